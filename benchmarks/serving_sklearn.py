"""The peer of ``benchmarks.serving_tables``: a pickled classifier behind plain Starlette routes."""

import io
import pickle
import socket
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

classifier, columns = pickle.loads(Path(sys.argv[1]).read_bytes())
classes = list(map(str, classifier.classes_))


async def answer(request: Request) -> JSONResponse:
    if request.headers["content-type"] == "text/csv":
        samples = pd.read_csv(io.BytesIO(await request.body()))[columns].to_numpy(np.float32)
    else:
        samples = np.array([[row[name] for name in columns] for row in await request.json()], np.float32)
    probabilities = classifier.predict_proba(samples)
    records = [
        {
            "class": classes[best],
            "probability": row[best],
            "probabilities": dict(zip(classes, row, strict=True)),
        }
        for best, row in zip(probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True)
    ]
    return JSONResponse({"predictions": records})


listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"Ready at http://127.0.0.1:{listener.getsockname()[1]}/", file=sys.stderr, flush=True)
application = Starlette(routes=[Route("/predict", answer, methods=["POST"])])
uvicorn.Server(uvicorn.Config(application, log_config=None, access_log=False)).run([listener])
