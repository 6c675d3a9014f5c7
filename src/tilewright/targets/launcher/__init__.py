"""The native launcher: one C function, compiled once, that runs any plan from a table of plain data.

    status = launch(table, values, stream)

`table.py` lays the data out, `code.py` is the function, and `builtin.py` lets Python call it without ctypes.
"""
