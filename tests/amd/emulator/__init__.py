"""Runs linked code objects, an instruction at a time, in tinygrad's emulator of CDNA, RDNA 3 and RDNA 4.

That emulator follows AMD's own pseudocode and shares nothing with Tilewright. It is no part of the project: its archive
lies in `amd_emulator/`, beside the folder that `TILEWRIGHT_TEST_DATA` names.
"""
