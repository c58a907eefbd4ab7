"""onnxruntime-web: its WebAssembly kernels in Node, or its WebNN provider in Chrome or Edge."""

import atexit
import base64
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# A message that matches one of these is a clean refusal. Any other is an internal error on a valid model.
# The first list is that of ort.py, since the kernels are the same.
REFUSALS = [
    r"not (yet |currently )?(supported|implemented)",
    r"unsupported|unimplemented",
    r"(does not|doesn't|do not|don't) (yet |currently )?support",
    r"only .{0,80}support|supports? only|supported only",
    r"Weight (zero point must be zero|point must be constant)|sequence_lens\. All values must be > 0",
    r"model_type == IGenerationParameters::kModelTypeGpt was false",
    # The schema of an older release, or a build without the type.
    r"Unrecognized attribute|Invalid tensor data type \d+",
    r"has (in|out)put size \d+ not in (range|allowed)|is marked single but has an empty string",
    r"Type '\S+' of input parameter .* is invalid",
    r"is under development and support for this is limited",
    r"is not currently registered or supported",
    # Limits of the normalizations and other elementwise kernels.
    r"should have \d dimensions?(,| and) dimension size (is )?known",
    r"Size of X\.shape\[axis:\] must be at least 1",
    r"(branch and hidden dimensions|X last dimension) must be positive",
    r"Input 0 is expected to have 1 or more dimensions, got 0",
    r"Attribute border needs to be specified",
    # Limits of the matrix products and of GatherBlockQuantized. FusedGemm needs an activation, with its parameters.
    r"unknown kernel type|No attribute with name:'(alpha|beta|gamma)'is defined",
    r"MatMulNBits block_size must not exceed|zero point and scale of input b should have same shape size",
    r"data tensor must have rank > 1|For uint8_t data, quantize_axis must be the last dimension",
    r"gather_axis and quantize_axis must not be the same",
    r"Post-activation SwiGLU clipping currently requires CUDA|CPU bfloat16 QMoE requires a shared layout",
    r"Shared CPU QMoE requires interleaved SwiGLU without sparse mixer",
    r"Dynamic pads tensor is required",
    r"q_norm_weight / k_norm_weight require do_rotary=1",
    r"currently supports .{0,30} only|expert_weight_bits'? must be (4 or 8|2, 4, or 8)",
    # Limits of the attention kernels with a cache.
    r"head_size (\(\d+\) )?must be a multiple of \d+|block_size must be a power of two and at least 16",
    r"batch_size must be 1 when sequence_length > 1 and past context is given",
    r"present_key and present_value must (be provided for quantized KV cache|both be provided or both omitted)",
    r"CPU GroupQueryAttention requires k_quant_type == v_quant_type",
    r"seqlens_k\[\d+\] = \d+ is too small for sequence_length",  # a padded prompt into a windowed cache
    r"'mask_index' with 4D data shall have is_unidirectional set to false",
    r"Attention cannot have both past and attention_bias",
    r"^past_present_share_buffer_ was false",
    r"past_sequence_length must be non-negative and less than max_sequence_length \((\d+)\), got \1$",
]
WEB_REFUSALS = [
    r"Could not find an implementation|Failed to find kernel",
    r"Can not convert u?int(64|32) data to int32",
    # The JavaScript API has no sparse tensors, and cannot make an output share an input's buffer.
    r"expected to be of type: 4 but received a tensor|past_key->DataRaw\(\) == present_key->DataRaw",
]
LEFT_TO_CPU = r"fallback to CPU EP has been explicitly disabled|Provider type for .* is not set|fell back to wasm"
UNKNOWN_OP = r"is not a registered function/op|No Op registered for"
# Cut from messages, in this order.
CLUTTER = [
    r"^.*?ERROR_MESSAGE: |\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"Non-zero status code returned while running \w+ node\. Name:'.*?' Status Message: ",
    r"Exception during (initialization|loading): |Failed to load model with error: |This is an invalid model\. ",
    r"In Node, \(.*?\) , Error |(?<=Node)( ?\(\S*\))? with schema\(\S*\)| in node \(\S*\)",
    r"Node ?(\(\S*\)|:\S*) (Op \(\w+\) )|Node:\S* |(?<=Node) ?\(\S*\)|\[\w+InferenceError\] ",
    r"\S*[/\\]\S+\.(cc|h|cpp):\d+ [^(]*\((?:[^()]|\([^()]*\))*\)( const)?( \[\w+ = [^\]]*\])? ?",
    r"\S+\.(cc|h|cpp):\d+ \S+ ?",
    r"^.* was false\. (?=\S)",
    r" (node )?with name '.*?'|\b0x[0-9a-f]{6,}",
]

# Runs beside onnxruntime-web, in Node or in the page. Tensors travel as {type, dims, data}, numbers in base64.
SERVER = r"""
function server(ort, settings) {
  const arrays = {bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
    int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
    uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array};
  const fromText = text => globalThis.Buffer ? new Uint8Array(Buffer.from(text, 'base64'))
    : Uint8Array.from(atob(text), letter => letter.charCodeAt(0));
  const toText = bytes => globalThis.Buffer ? Buffer.from(bytes).toString('base64')
    : btoa(Array.from(bytes, byte => String.fromCharCode(byte)).join(''));
  const webnn = settings.provider === 'webnn';
  let session, context, dispatches = 0;
  const withoutInt64 = (key, value) => key === 'dataTypes' ? value.filter(type => !/int64/.test(type)) : value;
  const actions = {
    async start() {
      Object.assign(ort.env.wasm, {numThreads: 1, wasmPaths: settings.wasmPaths});
      ort.env.logLevel = 'fatal';
      if (webnn) {
        if (!navigator.ml) throw new Error('this browser has no WebNN');
        const {dispatch, opSupportLimits} = MLContext.prototype;
        MLContext.prototype.dispatch = function (...all) { dispatches++; return dispatch.apply(this, all); };
        if (settings.force_int32) MLContext.prototype.opSupportLimits = function () {
          return JSON.parse(JSON.stringify(opSupportLimits.call(this)), withoutInt64);
        };
        context = await navigator.ml.createContext({deviceType: settings.device});
        context.lost.then(() => { context = null; });
      }
      // Compiles the WebAssembly module, outside any case's time. Only the empty model may be at fault.
      await actions.load({model: '', sizes: {}}).catch(error => { if (!/ERROR_CODE/.test(error)) throw error; });
      return {version: ort.env.versions.web};
    },
    async load({model, sizes}) {
      const previous = session;
      session = null;
      await previous?.release();
      const extra = {...settings.session_options, ...(webnn && {'session.disable_cpu_ep_fallback': '1'})};
      session = await ort.InferenceSession.create(fromText(model), {
        executionProviders: [webnn ? {name: 'webnn', context, deviceType: settings.device} : 'wasm'],
        graphOptimizationLevel: settings.optimization === 'none' ? 'disabled' : settings.optimization,
        freeDimensionOverrides: sizes, logSeverityLevel: 4, extra});
      return {};
    },
    async run({inputs}) {
      const feeds = Object.fromEntries(Object.entries(inputs).map(([name, {type, dims, data}]) =>
        [name, new ort.Tensor(type, type === 'string' ? data : new arrays[type](fromText(data).buffer), dims)]));
      const before = dispatches, results = await session.run(feeds);
      if (webnn && dispatches === before) throw new Error('the node fell back to wasm');
      return {outputs: session.outputNames.map(name => results[name]).map(({type, dims, data}) => ({type, dims,
        data: type === 'string' ? data : toText(new Uint8Array(data.buffer, data.byteOffset, data.byteLength))}))};
    },
  };
  // If WebNN fails to build a graph, ORT leaves the rejection unhandled and never returns.
  const stuck = new Promise(resolve => globalThis.addEventListener?.('unhandledrejection',
    event => resolve({crash: `stuck after an unhandled rejection: ${event.reason?.message}`})));
  return request => Promise.race([stuck, actions[request.action](request)]).catch(error => {
    // After a trap, or an exception that escapes from C++, the module's state is not to be trusted.
    if (error instanceof WebAssembly.RuntimeError) return {crash: `WebAssembly trap: ${error.message}`};
    if (!(error instanceof Error)) return {crash: 'an uncaught C++ exception'};
    return session && webnn && !context ? {crash: 'the WebNN context was lost'} : {error: error.message};
  });
}
"""
HOST = r"""
const fs = require('fs'), path = require('path'), settings = JSON.parse(process.argv[1]);
const library = name => require(path.join(settings.node_modules, name));
const answer = reply => new Promise(done => process.stdout.write(`\n\0${JSON.stringify(reply)}\n`, done));
let browser;

async function inNode() {
  if (settings.wasm) settings.wasmPaths = require('url').pathToFileURL(settings.wasm + path.sep).href;
  const dist = path.join(settings.node_modules, 'onnxruntime-web', 'dist');
  return server(require(path.join(dist, 'ort.node.min.js')), settings);
}

async function inBrowser() {
  const folders = [settings.wasm, path.join(settings.node_modules, 'onnxruntime-web', 'dist')].filter(Boolean);
  const site = require('http').createServer((request, response) => {
    const name = path.basename(request.url), type = {'.mjs': 'text/javascript', '.wasm': 'application/wasm'};
    const file = type[path.extname(name)] && folders.map(each => path.join(each, name)).find(fs.existsSync);
    response.writeHead(file || !name ? 200 : 404, {'Content-Type': type[path.extname(name)] ?? 'text/html'});
    response.end(file ? fs.readFileSync(file) : '');
  });
  await new Promise(listening => site.listen(0, '127.0.0.1', listening));
  const args = ['--enable-features=WebMachineLearningNeuralNetwork'];
  const choices = settings.browser ? [{executablePath: settings.browser}] : [{channel: 'chrome'}, {channel: 'msedge'}];
  let problem;
  for (const choice of choices)
    browser ??= await library('playwright-core').chromium.launch({...choice, args}).catch(e => { problem = e; });
  if (!browser) throw new Error(settings.browser ? problem.message.split('\n')[0]
    : 'found neither Chrome nor Edge; install one, or name yours in OPCONFORM_BROWSER');
  const page = await browser.newPage();
  await page.goto(`http://127.0.0.1:${site.address().port}/`);
  await page.evaluate(`import('/ort.all.min.mjs').then(ort => {
    window.serve = (${server})(ort, ${JSON.stringify(settings)}); })`);
  return request => page.evaluate(request => window.serve(request), request).catch(
    () => ({crash: 'the browser or its page crashed'}));
}

// Even in the middle of a request that hangs. Playwright closes the browser on exit.
process.stdin.on('end', () => setTimeout(process.exit, 1000));

(async () => {
  try {
    const serve = await (settings.provider === 'webnn' ? inBrowser() : inNode());
    for await (const line of require('readline').createInterface({input: process.stdin}))
      await answer(await serve(JSON.parse(line)));
  } catch (error) {
    await answer({error: error.message.split('\n')[0]});
  }
  await browser?.close();
  process.exit();
})();
"""

SETTINGS: dict[str, Any] = {
    "provider": "wasm",
    "node_modules": "node_modules",
    "wasm": "",  # a folder with another build of ort-wasm-*.mjs and .wasm
    "optimization": "none",
    "session_options": {},
    "browser": os.environ.get("OPCONFORM_BROWSER", ""),
    "device": "cpu",
    "force_int32": False,  # hide WebNN's int64, so that ORT's fallback to int32 runs
}
ONNX_TYPES_BEYOND_JAVASCRIPT = {14: "complex64", 15: "complex128", 16: "bfloat16"} | dict.fromkeys(
    range(17, 21), "float8"
)
node: subprocess.Popen[bytes] | None = None
release = ""
loaded: object = None  # which model and sizes the one session holds


class MissingOp(NotImplementedError):
    lacks_op = True


def version() -> str:
    return release


def configure(settings: dict[str, Any]) -> None:
    global node, release
    SETTINGS.update(settings)
    program = shutil.which("node")
    if program is None:
        raise RuntimeError("node is not on PATH; install Node.js 20 or newer")
    options = {key: str(int(v) if isinstance(v, bool) else v) for key, v in SETTINGS["session_options"].items()}
    passed = SETTINGS | {"node_modules": str(Path(SETTINGS["node_modules"]).absolute()), "session_options": options}
    command = [program, "--eval", SERVER + HOST, json.dumps(passed)]
    node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(node.communicate)
    release = _ask(action="start")["version"]


def load(model: bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    if node is None:
        configure({})
    declared, text = _declared_inputs(model), base64.b64encode(model).decode()
    # WebNN takes static shapes only, so symbolic sizes are fixed to those of each call.
    symbols = [each for each in declared if SETTINGS["provider"] == "webnn"]

    def hold(sizes: dict[str, int]) -> None:
        global loaded
        if loaded != (run, sizes):
            loaded = None
            _ask(action="load", model=text, sizes=sizes)
            loaded = (run, sizes)

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        hold({symbol: inputs[name].shape[axis] for name, axis, symbol in symbols if name in inputs})
        reply = _ask(action="run", inputs={name: _encoded(array) for name, array in inputs.items()})
        return [_decoded(**tensor) for tensor in reply["outputs"]]

    if not symbols:
        hold({})
    return run


def _encoded(array: np.ndarray) -> dict[str, Any]:
    if array.dtype == object:
        return {"type": "string", "dims": array.shape, "data": array.ravel().tolist()}
    return {"type": array.dtype.name, "dims": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


def _decoded(type: str, dims: list[int], data: Any) -> np.ndarray:
    if type == "string":
        return np.array(data, dtype=object).reshape(dims)
    if type in ("int4", "uint4"):  # low half first; shifting int8 to the right extends the sign
        bits = np.frombuffer(base64.b64decode(data), type.replace("4", "8"))
        return np.reshape(np.stack([bits << 4, bits], axis=-1).ravel()[: int(np.prod(dims))] >> 4, dims)
    return np.frombuffer(base64.b64decode(data), type).reshape(dims)


def _ask(**request: Any) -> Any:
    assert node and node.stdin and node.stdout
    try:
        node.stdin.write(json.dumps(request).encode() + b"\n")
        node.stdin.flush()
    except OSError:
        pass  # Node has ended, and may have said why
    line = next((line for line in node.stdout if line.startswith(b"\0")), None)
    reply = json.loads(line[1:]) if line else {"crash": f"Node ended with status {node.wait()}"}
    if "crash" in reply:
        raise SystemExit(reply["crash"])
    if "error" in reply:
        raise _translated(reply["error"])
    return reply


def _translated(text: str) -> Exception:
    message = text = " ".join(text.split())
    for pattern in CLUTTER:
        message = re.sub(pattern, "", message)
    message = message.strip() or text
    if re.search(UNKNOWN_OP, text):
        return MissingOp(message)
    if re.search(LEFT_TO_CPU, text):
        return NotImplementedError("the provider does not take this node")
    if "ERROR_CODE: 9," in text or any(
        re.search(pattern, message, re.IGNORECASE) for pattern in REFUSALS + WEB_REFUSALS
    ):
        return NotImplementedError(message)
    return RuntimeError(message)


def _declared_inputs(model: bytes) -> list[tuple[str, int, str]]:
    """The name, axis and symbol of each symbolic size. Refuses the types that JavaScript cannot pass."""
    symbols = []
    for value in (*_find(model, 7, 11), *_find(model, 7, 12)):  # the graph's inputs and outputs
        for number in _find(value, 2, 1, 1):
            if number in ONNX_TYPES_BEYOND_JAVASCRIPT:
                raise NotImplementedError(f"onnxruntime-web has no {ONNX_TYPES_BEYOND_JAVASCRIPT[number]} tensors")
    for value in _find(model, 7, 11):
        for axis, dimension in enumerate(_find(value, 2, 1, 2, 1)):
            symbols += [(_find(value, 1)[0].decode(), axis, symbol.decode()) for symbol in _find(dimension, 2)]
    return symbols


def _find(message: bytes, field: int, *deeper: int) -> list[Any]:
    """The values at a path of field numbers in a protobuf message."""
    found, position = [], 0

    def varint() -> int:
        nonlocal position
        start = position
        while message[position] & 0x80:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(message[start:position]))

    while position < len(message):
        key = varint()
        size = varint() if key & 7 == 2 else {1: 8, 5: 4}.get(key & 7, 0)
        value: Any = message[position : position + size] if key & 7 else varint()
        position += size
        if key >> 3 == field:
            found += _find(value, *deeper) if deeper else [value]
    return found
