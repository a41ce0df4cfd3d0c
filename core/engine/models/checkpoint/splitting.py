"""How byte-level tokenizers split a text before they merge. A GGUF file holds only a name."""

from dataclasses import dataclass, replace

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _THREE_DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_LINE_END, _TRIPLE = r"[\r\n]", "[0-9]{3}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_OPERATOR = r"\p{P}$+<=>^~|"


def _words(digits: str, letter: str = r"\p{L}") -> str:
    """As OpenAI's cl100k does."""
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_BEFORE_A_WORD}[{letter}]+", digits, symbols, _SPACES])


def _cased_words(digits: str, ending: str = "", but: str = "", after: str = "/") -> str:
    """As OpenAI's o200k does: a capital starts a new word."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = (f"{_BEFORE_A_WORD}{upper}{a}{lower}{b}{ending}" for a, b in ("*+", "+*"))
    return "|".join([*words, digits, rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after}]*", _SPACES])


_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek's first models list the cased letters, without these scripts and letters.
_UNLISTED = "\u0560-\u0588\u10c7-\u10ff\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68\U0001d400-\U0001dfff"
_DEEPSEEK = (
    _LINE_END,
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _ASIAN,
    _NUMBER,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_KIMI = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", r"&&\P{Han}", after="")


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each in turn cuts out what it matches."""
    whole_words: bool = False
    """A word that is a token is taken as it is, whatever the merges would make of it."""
    bos: bool = False
    """Unless the file says otherwise, a text begins with the BOS token."""
    nfc: bool = False


_CL100K = Splitting((_words(_THREE_DIGITS),))
_O200K = Splitting((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True)
_BY_NAMES = {
    "default": Splitting((f"[{_OPERATOR}]+", _GPT_2, _NUMBER, _TRIPLE)),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion granite-docling roberta-bpe": Splitting(
        (_GPT_2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT_2)),
    "modern-bert": Splitting((_GPT_2,), nfc=True),
    "falcon": Splitting((f"[{_OPERATOR}`]+", _GPT_2, _TRIPLE)),
    "dbrx smaug-bpe chatglm-bpe": _CL100K,
    "glm4 glm5": replace(_CL100K, whole_words=True),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": replace(_CL100K, whole_words=True, bos=True),
    "qwen2 deepseek-r1-qwen megrez": Splitting((_words(_DIGIT),), nfc=True),
    "stablelm2 hunyuan": Splitting((_words(_DIGIT),)),
    "qwen35": Splitting((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": Splitting((_cased_words(_DIGIT),), whole_words=True, bos=True),
    "gpt-4o llama4": _O200K,
    "minimax-m2": replace(_O200K, whole_words=False),
    "kimi-k2": Splitting((_KIMI,), whole_words=True),
    "deepseek-llm": Splitting(_DEEPSEEK),
    "deepseek-coder": Splitting((_LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "deepseek-v3 joyai-llm hunyuan-dense": Splitting(_DEEPSEEK_V3),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""
