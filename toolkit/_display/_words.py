"""Numbers as words."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size_text(nbytes: float) -> str:
    """Such as `512 B` or `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def amount(number: float) -> str:
    """Such as `950` or `1.25 G`."""
    for prefix in "", " k", " M", " G", " T", " P":
        if number < 999.5 or prefix == " P":
            break
        number /= 1000
    return f"{number:.3g}{prefix}"
