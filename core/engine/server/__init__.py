"""The HTTP APIs. Only the routes are public: see docs/reference/http.md.

A request goes through `app` (its route, and who may send it), `transport` (its body), a handler in
`dialects` (its translation) and `job` (to the engine). Its reply comes back the same way.
"""
