"""An adapter for tract: `opconform run --backend my-tract`, with the opconform.toml beside this file."""

import tempfile
from pathlib import Path

import tract

version = tract.version


def load(model):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model)
        try:
            graph = tract.onnx().load(path).into_model()
        except tract.TractError as error:
            cause = str(error).strip().splitlines()[-1]
            refused = any(word in str(error).lower() for word in ("unimplemented", "unsupported", "not supported"))
            raise (NotImplementedError if refused else RuntimeError)(cause) from None
    names = [graph.input_name(index) for index in range(graph.input_count())]
    plan = graph.into_runnable()
    return lambda inputs: [output.to_numpy() for output in plan.run([inputs[name] for name in names])]
