"""The OpenAI-compatible HTTP API. Only the API itself is public: see docs/reference/http.md.

A chat request goes: `run` (the socket), `gate` (id and key), `transport` (the body), `endpoints`
(parsing, by `protocol`), `endpoints.chat`, `conversation` (the prompt), `job` (to `AsyncLLM`).
Its reply comes back through `endpoints.choices` and `message_reader`.
"""
