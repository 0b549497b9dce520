"""Names and numbers that people spell in several ways, brought to one form."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from fedsmear.errors import UserError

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


def has_one_spelling(plain: str) -> bool:
    """Whether `plain_number` surely gives this for no other text: what it changes ends in a part with no letter."""
    return any(map(str.isalpha, plain.rpartition("/")[2]))


INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad"))  # what pasting leaves behind


def tidy(text: str) -> str:
    """The text with single spaces and composed accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def typed_name(text: str, what: str, longest: int = 100) -> str:
    """A name or an id that a person typed, tidied. One that is empty, long or has control characters is refused."""
    if not 0 < len(name := tidy(text)) <= longest or {"Cc", "Cs"} & set(map(unicodedata.category, name)):
        raise UserError(f"Give {what}, in at most {longest} printable characters.")
    return name


def fold(text: str) -> str:
    """A key that is equal for spellings that differ only in case, spacing or how accents are encoded."""
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def bare(text: str) -> str:
    """A name's letters and digits alone, folded."""
    return re.sub(r"[\W_]", "", fold(text))


@lru_cache(65536)
def value_key(text: str) -> str:
    """Like `fold`, and also equal for a whole number however a spreadsheet left it."""
    return plain_number(fold(text.translate(INVISIBLE)))


def usual_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Maps each spelling to the commonest one of the same value. A number that is spelt in several ways is plain."""
    counts = Counter(texts)
    usual: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        key = value_key(text)
        if fold(usual.setdefault(key, tidy(text))) != fold(text):
            usual[key] = key
    return {text: usual[value_key(text)] for text in counts}


YES, NO = frozenset({"1", "true", "yes", "y", "+"}), frozenset({"0", "false", "no", "n", "-"})
DISEASED = frozenset(
    {"parasitized", "parasitised", "parasite", "infected", "malaria", "positive", "pos", "abnormal"}
    | {"all", "leukemia", "leukaemia", "malignant", "blast", "cancer", "diseased"}
)
HEALTHY = frozenset(
    {"uninfected", "non-infected", "not infected", "negative", "neg", "healthy", "normal", "benign", "hem"}
)


def heading(cell: str) -> str:
    """A title without its case and spacing."""
    return re.sub(r"[\s_.-]", "", fold(cell).replace("#", "no"))
