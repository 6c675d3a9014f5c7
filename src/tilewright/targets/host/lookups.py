"""x86's look-ups in a table of 16 entries that lies in a register."""

from tilewright.builder import Value


def look_up_floats(table: Value, places: Value) -> Value:
    """AVX-512's vpermps. Of each lane's place, only the low four bits count."""
    return table.like(table.k.call("llvm.x86.avx512.permvar.sf.512", table.ir.type, [table.ir, places.ir]))


def look_up_bytes(table: Value, places: Value) -> Value:
    """AVX2's vpshufb, for 32 places below 16."""
    k = table.k
    return places.like(k.call("llvm.x86.avx2.pshuf.b", places.ir.type, [k.vector([table, table]).ir, places.ir]))
