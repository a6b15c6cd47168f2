"""The HTTP server of ``veles-lite serve``. Its interface is HTTP, so no name here is public.

`server` listens, and `app` routes a request to `inference` or `predict_route`. Those read its samples, which
then wait in `batches` for the net. `requests` and `memory` keep each request within the server's limits.
"""
