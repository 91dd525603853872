// node host.mjs PACKAGES FOLDER ENGINE: runs FOLDER/cases.json, and writes FOLDER/results.json.
// ENGINE is node, or in headless Chromium wasm, webgpu (the native provider) or jsep (the older WebGPU provider).

import fs from "node:fs";
import http from "node:http";
import { createRequire } from "node:module";
import path from "node:path";
import { fileURLToPath } from "node:url";
import { runCase } from "./runner.mjs";

const [packages, folder, engine] = process.argv.slice(2);
const require = createRequire(path.resolve(packages, "index.js"));
const cases = JSON.parse(fs.readFileSync(path.join(folder, "cases.json"), "utf8"));

async function inNode() {
  const ort = require("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const read = async (file) => new Uint8Array(fs.readFileSync(path.join(folder, file)));
  const write = async (file, bytes) => fs.writeFileSync(path.join(folder, file), bytes);
  const results = [];
  for (const found of cases) {
    results.push(await runCase(ort, "wasm", found, read, write).then((runs) => ({ runs }), (error) => ({ error: `${error}` })));
  }
  return results;
}

function serve() {
  const roots = {
    ort: path.dirname(require.resolve("onnxruntime-web")),
    own: path.dirname(fileURLToPath(import.meta.url)),
    data: folder,
  };
  const server = http.createServer((request, response) => {
    const [, root, name] = request.url.split("/");
    if (!roots[root]) return response.writeHead(200, { "Content-Type": "text/html" }).end("<title>check</title>");
    const file = path.join(roots[root], path.basename(name));
    if (request.method === "PUT") return request.pipe(fs.createWriteStream(file)).on("finish", () => response.end());
    const type = { ".mjs": "text/javascript", ".wasm": "application/wasm" }[path.extname(file)];
    response.writeHead(200, { "Content-Type": type ?? "application/octet-stream" });
    fs.createReadStream(file).pipe(response);
  });
  return new Promise((resolve) => server.listen(0, "127.0.0.1", () => resolve(server)));
}

async function inPage([engine, found]) {
  // The software adapter's subgroups have 4 lanes. With those, the native provider's flash kernel is wrong for any
  // attention of 32 queries or more, so the feature is hidden.
  const adapter = await navigator.gpu?.requestAdapter();
  if (adapter?.info.subgroupMinSize < 8) {
    const features = new Set([...adapter.features].filter((name) => !name.includes("subgroup")));
    Object.defineProperty(GPUAdapter.prototype, "features", { get: () => features });
  }
  const ort = await import(`/ort/${engine === "jsep" ? "ort.min.mjs" : `ort.${engine}.min.mjs`}`);
  const { runCase } = await import("/own/runner.mjs");
  ort.env.wasm.numThreads = 1;
  if (engine !== "wasm") ort.env.logLevel = "verbose";
  const read = async (file) => new Uint8Array(await (await fetch(`/data/${file}`)).arrayBuffer());
  const write = (file, body) => fetch(`/data/${file}`, { method: "PUT", body: body.slice() });
  const running = runCase(ort, engine === "wasm" ? "wasm" : "webgpu", found, read, write);
  return running.then((runs) => ({ runs }), (error) => ({ error: `${error}` }));
}

async function inBrowser() {
  const server = await serve();
  const browser = await require("playwright-core").chromium.launch({
    executablePath: process.env.CHROMIUM,
    args: ["--enable-unsafe-webgpu", "--enable-unsafe-swiftshader", "--use-webgpu-adapter=swiftshader"],
  });
  const results = [];
  for (const found of cases) {
    const page = await browser.newPage();
    const onCpu = new Set();
    page.on("console", (message) => {
      const missing = message.text().match(/kernel not found in registries for Op type: (\w+)/);
      if (missing) onCpu.add(missing[1]);
    });
    await page.goto(`http://127.0.0.1:${server.address().port}/`);
    const result = await page.evaluate(inPage, [engine, found]).catch((error) => ({ error: `${error}` }));
    results.push({ ...result, onCpu: [...onCpu].sort() });
    await page.close();
  }
  await browser.close();
  server.close();
  return results;
}

fs.writeFileSync(path.join(folder, "results.json"), JSON.stringify(await (engine === "node" ? inNode() : inBrowser())));
