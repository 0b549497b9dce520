"""Whole numbers in ids and labels, which a spreadsheet respells."""

import re

# It may follow a lab's name. `1.000` is left alone, since that is a thousand in much of the world.
WHOLE_NUMBER = re.compile(r"""(^|/)(?:'|=")?0*(0|[1-9][0-9]*)(?:[.,]00?)?"?$""")


def plain_number(text: str) -> str:
    """`7` for `007`, `7.0` and `'007`. Any other text is returned as it is."""
    return WHOLE_NUMBER.sub(r"\1\2", text)
