"""Shares as text. Rounding never turns a few into none, or most into all."""


def rounded(share: float, digits: int, scale: int = 1) -> str:
    """`scale` times the share, to `digits` decimals."""
    text, step = f"{scale * share:z.{digits}f}", 10**-digits
    if share > 0 and float(text) == 0:
        return f"<{step:.{digits}f}"
    return f">{scale - step:.{digits}f}" if share < 1 and float(text) == scale else text


def percent(share: float, digits: int = 1) -> str:
    """Such as 96.8%, <0.1% or >99.9%."""
    return rounded(share, digits, 100) + "%"
