"""The fixed limits on one request. docs/reference/http.md states them."""

MAX_CHOICES = 2048  # Prompts times `n`.
MAX_INPUTS = 2048  # Texts to embed, classify or rank.
MAX_QUERY_CHARACTERS = 20_000_000  # A query's, times the documents to rank.
MAX_N = 128
MAX_MESSAGES = 10_000
MAX_PARTS = 256  # Content parts, or tool calls, in one message.
MAX_TOOLS = 512
MAX_LOGIT_BIAS = 4096
MAX_ALLOWED_TOKEN_IDS = 4096
MAX_LOGPROBS = 20
MAX_SCORES = 2_000_000  # Logprobs in a reply of several choices.
MAX_FIELDS = 256  # Keys of an object that is not a schema.
MAX_IGNORED_NAMES = 500  # That the log tells of, from all requests together.
MAX_STRUCTURE = 250_000  # Arrays, objects and keys in a body.
MAX_TOKENIZE = 2_000_000  # Characters to /tokenize, or tokens to /detokenize.
MAX_HEADER_BYTES = 1 << 16
