"""The HTTP server of ``veles-lite serve``. Its interface is HTTP, so no name here is public.

`server` listens, and `app` passes each request to one of two routes: `inference` for the Open Inference
Protocol, or `predict_route` for files and rows. The route reads the request's samples, which then wait in
`batches` for the net. `requests` and `memory` keep each request within the server's limits.
"""
