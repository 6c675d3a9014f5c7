"""The library for C and Fortran programs.

On the CPU it needs no Python: `kernels.py` compiles kernels ahead of time, and `sources/cpu.c` picks among them. For a
GPU it starts an interpreter, which plans each new call (`server.py`), and repeats it through the native launcher.
"""
