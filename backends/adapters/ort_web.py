"""onnxruntime-web: its WebAssembly kernels in Node, or its WebNN provider in Chrome or Edge.

For WebNN, the page is served on the loopback interface. ONNX Runtime falls back to WebAssembly in silence, so WebNN's
dispatches are counted, and a case that ran without any is unsupported.
"""

import atexit
import base64
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ._common import IN_FLOAT16, ORT_IN_FLOAT16, matches, nibbles, packed
from ._ort_log import CPU, TAKES_NO_NODE, placements
from ._ort_messages import translated
from ._protobuf import find

Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]

# Clean refusals, besides those of every build.
WEB_REFUSALS = [
    r"ERROR_CODE: 9,|Could not find an implementation|Failed to find kernel",
    r"Can not convert u?int(64|32) data to int32",
    # The JavaScript API has no sparse tensors, and cannot make an output share an input's buffer.
    r"expected to be of type: 4 but received a tensor|past_key->DataRaw\(\) == present_key->DataRaw",
]

# Runs beside onnxruntime-web, in Node or in the page. Tensors travel as {type, dims, data}, numbers in base64.
SERVER = r"""
function server(ort, settings) {
  const arrays = {bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
    int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
    uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
    int4: Uint8Array, uint4: Uint8Array};
  const bytesOf = letters => new Uint8Array(letters.length).map((_, index) => letters.charCodeAt(index));
  const fromText = text => globalThis.Buffer ? new Uint8Array(Buffer.from(text, 'base64')) : bytesOf(atob(text));
  const toText = bytes => globalThis.Buffer ? Buffer.from(bytes).toString('base64')
    : btoa(Array.from(bytes, byte => String.fromCharCode(byte)).join(''));
  const webnn = settings.provider === 'webnn';
  let session, context, dispatches = 0, log = [];
  const withoutInt64 = (key, value) => key === 'dataTypes' ? value.filter(type => !/int64/.test(type)) : value;
  const actions = {
    async start() {
      Object.assign(ort.env.wasm, {numThreads: 1, wasmPaths: settings.wasmPaths});
      ort.env.logLevel = 'fatal';
      if (webnn) {
        if (!navigator.ml) throw new Error('this browser has no WebNN');
        // The WebAssembly module writes its log to the function that is here when it starts.
        console.error = line => { if (/VerifyEachNodeIsAssignedToAnEp/.test(line)) log.push(line); };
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
    async load({model, sizes, fallback}) {
      const previous = session;
      session = null;
      await previous?.release();
      log = [];
      const extra = {...settings.session_options, ...(webnn && !fallback && {'session.disable_cpu_ep_fallback': '1'})};
      session = await ort.InferenceSession.create(fromText(model), {
        executionProviders: [webnn ? {name: 'webnn', context, deviceType: settings.device} : 'wasm'],
        graphOptimizationLevel: settings.optimization === 'none' ? 'disabled' : settings.optimization,
        freeDimensionOverrides: sizes, logSeverityLevel: fallback ? 0 : 4, extra});
      return {log: log.join('\n')};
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
  // The browser drops a connection that brings a message of 100 MB, which a real node's weights reach.
  const PIECE = 1 << 24;
  const inPieces = async text => {
    for (let start = 0; start < text.length; start += PIECE)
      await page.evaluate(piece => { (window.pieces ??= []).push(piece); }, text.slice(start, start + PIECE));
    return page.evaluate(() => window.serve(JSON.parse(window.pieces.splice(0).join(''))));
  };
  return request => inPieces(JSON.stringify(request)).catch(() => ({crash: 'the browser or its page crashed'}));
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
ONNX_TYPES_BEYOND_JAVASCRIPT = {
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
    23: "float4",
    25: "uint2",
    26: "int2",
    **dict.fromkeys((17, 18, 19, 20, 24), "float8"),
}
FOUR_BIT_TYPES = {21: "uint4", 22: "int4"}
node: subprocess.Popen[bytes] | None = None
release = ""
loaded: object = None  # which model and sizes the one session holds


def version() -> str:
    return release


def _trades() -> dict[str, list[str]]:
    return ORT_IN_FLOAT16 if SETTINGS["provider"] == "wasm" else IN_FLOAT16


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


def load(model: bytes) -> Run:
    return _load(model, may_fall_back=False)


def _load_whole(model: bytes) -> Run:
    """Its `on_cpu` names the nodes that WebNN left to the WebAssembly kernels."""
    return _load(model, may_fall_back=SETTINGS["provider"] == "webnn")


def _load(model: bytes, may_fall_back: bool) -> Run:
    if node is None:
        configure({})
    declared, text = _declared_inputs(model), base64.b64encode(model).decode()
    four_bits = _four_bit_inputs(model)
    # WebNN takes static shapes only, so symbolic sizes are fixed to those of each call.
    symbols = [each for each in declared if SETTINGS["provider"] == "webnn"]

    def hold(sizes: dict[str, int]) -> None:
        global loaded
        if loaded != (run, sizes):
            loaded = None
            placed = placements(_ask(action="load", model=text, sizes=sizes, fallback=may_fall_back)["log"])
            if may_fall_back and not placed:  # A build that does not tell where its nodes are may not fall back.
                _ask(action="load", model=text, sizes=sizes)
            if list(placed) == [CPU]:
                raise NotImplementedError(TAKES_NO_NODE)
            run.on_cpu = placed.get(CPU, [])  # type: ignore[attr-defined]
            loaded = (run, sizes)

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        hold({symbol: inputs[name].shape[axis] for name, axis, symbol in symbols if name in inputs})
        encoded = {name: _encoded(array, four_bits.get(name)) for name, array in inputs.items()}
        reply = _ask(action="run", inputs=encoded)
        return [_decoded(**tensor) for tensor in reply["outputs"]]

    if not symbols:
        hold({})
    return run


def _encoded(array: np.ndarray, four_bit_type: str | None) -> dict[str, Any]:
    if array.dtype == object:
        return {"type": "string", "dims": array.shape, "data": array.ravel().tolist()}
    data = (packed(array, 4) if four_bit_type else array).tobytes()
    return {"type": four_bit_type or array.dtype.name, "dims": array.shape, "data": base64.b64encode(data).decode()}


def _decoded(type: str, dims: list[int], data: Any) -> np.ndarray:
    if type == "string":
        return np.array(data, dtype=object).reshape(dims)
    if type in ("int4", "uint4"):
        return nibbles(np.frombuffer(base64.b64decode(data), type.replace("4", "8")), dims)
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
        raise translated(reply["error"], is_refusal=matches(WEB_REFUSALS, reply["error"]), on_cpu=False)
    return reply


def _four_bit_inputs(model: bytes) -> dict[str, str]:
    """The type of each, which its array cannot tell."""
    return {
        str(find(value, 1)[0], "utf-8"): FOUR_BIT_TYPES[number]
        for value in find(model, 7, 11)
        for number in find(value, 2, 1, 1)
        if number in FOUR_BIT_TYPES
    }


def _declared_inputs(model: bytes) -> list[tuple[str, int, str]]:
    """The name, axis and symbol of each symbolic size. Refuses the types that JavaScript cannot pass."""
    symbols = []
    for value in (*find(model, 7, 11), *find(model, 7, 12)):  # the graph's inputs and outputs
        for number in find(value, 2, 1, 1):
            if number in ONNX_TYPES_BEYOND_JAVASCRIPT:
                raise NotImplementedError(f"onnxruntime-web has no {ONNX_TYPES_BEYOND_JAVASCRIPT[number]} tensors")
    for value in find(model, 7, 11):
        for axis, dimension in enumerate(find(value, 2, 1, 2, 1)):
            symbols += [(str(find(value, 1)[0], "utf-8"), axis, str(symbol, "utf-8")) for symbol in find(dimension, 2)]
    return symbols
