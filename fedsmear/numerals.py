"""Whole numbers in ids and labels, which spreadsheets and scripts respell."""

import re
from decimal import Decimal

# It may follow a lab's name. `1.000` is left alone, since that is a thousand in much of the world.
WHOLE_NUMBER = re.compile(r"""(^|/)(?:'|="|\+)?(-?)0*(0|[1-9][0-9]*)(?:[.,](?:00?|0{4,}))?"?$""")
GROUPED = re.compile(r"[1-9][0-9]{0,2}([,. '])[0-9]{3}(\1[0-9]{3})+")
EXPONENT = re.compile(r"[0-9](?:\.([0-9]+)e\+?|e\+)([0-9]{1,2})")


def plain_number(text: str) -> str:
    """`7` for `007`, `7.0`, `7e+00` and `'007`. Any other text is returned as it is, as is a rounded number."""
    if (found := EXPONENT.fullmatch(text)) and int(found[2]) <= max(9, len(found[1] or "")):
        text = f"{Decimal(text).normalize():f}"
    elif found := GROUPED.fullmatch(text):
        text = text.replace(found[1], "")
    return WHOLE_NUMBER.sub(r"\1\2\3", text)
