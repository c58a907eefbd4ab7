"""An adapter for tract: `opconform run --backend tract`, with the opconform.toml beside this file."""

import tempfile
from pathlib import Path

import tract


def version():
    return tract.version()


def load(model):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model)
        try:
            graph = tract.onnx().load(path).into_model()
        except tract.TractError as error:
            if "Unimplemented" in str(error) or "unsupported" in str(error).lower():
                raise NotImplementedError(str(error).splitlines()[-1]) from None
            raise
    names = [graph.input_name(index) for index in range(graph.input_count())]
    plan = graph.into_runnable()
    return lambda inputs: [output.to_numpy() for output in plan.run([inputs[name] for name in names])]
