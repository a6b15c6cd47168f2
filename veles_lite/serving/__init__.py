"""What ``veles-lite serve`` runs. Its interface is HTTP, so no name here is public.

A request passes `_app`, is read by `_inference` or `_people`, and waits in `_batches` for the net.
"""
