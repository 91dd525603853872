// Runs the cases that scripts/check_web.py wrote, in Node.js or in a page. `read` and `write` move the bytes.

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array, bool: Uint8Array };

async function tensors(ort, feeds, read) {
  const made = {};
  for (const [name, { file, type, dims }] of Object.entries(feeds)) {
    made[name] = new ort.Tensor(type, new ARRAYS[type]((await read(file)).slice().buffer), dims);
  }
  return made;
}

export async function runCase(ort, provider, { model, runs, repeats }, read, write) {
  const session = await ort.InferenceSession.create(await read(model), {
    executionProviders: [provider],
    logSeverityLevel: provider === "webgpu" ? 0 : 3, // the verbose log says where each node was placed
  });
  const results = [];
  for (const { feeds, prefix } of runs) {
    const inputs = await tensors(ort, feeds, read);
    const outputs = {};
    for (const [index, [name, { data, type, dims }]] of Object.entries(await session.run(inputs)).entries()) {
      outputs[name] = { file: `${prefix}-${index}`, type, dims };
      await write(outputs[name].file, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    }
    const milliseconds = [];
    for (let turn = 0; turn < repeats; turn++) {
      const start = performance.now();
      await session.run(inputs);
      milliseconds.push(performance.now() - start);
    }
    results.push({ outputs, milliseconds });
  }
  await session.release();
  return results;
}
