"""The types that the standard allows for the plain operators which rules write, and the CPU provider does not load."""

import onnx_ir as ir

_LACKING = {
    "BFLOAT16": "Add Conv ConvTranspose CumSum Div Equal Expand Gemm Greater GreaterOrEqual LeakyRelu Less MatMul "
    "Max Min Mul Neg NonZero ReduceMax ReduceMean ReduceSum Sigmoid Softmax Sqrt Sub Sum TopK Where",
    "DOUBLE": "Conv ConvTranspose NonZero",
    "BOOL": "Where",
    "INT8": "NonZero",
    "INT16": "Max Min NonZero Pad Where",
    "UINT16": "Max Min NonZero Pad TopK Where",
    "INT32": "Gemm",
    "UINT32": "CumSum Gemm NonZero ReduceMax ReduceMean ReduceSum TopK",
    "INT64": "Gemm",
    "UINT64": "CumSum Gemm NonZero ReduceMax ReduceMean ReduceSum TopK Where",
}
WITHOUT_CPU_KERNEL = frozenset(
    (name, ir.DataType[dtype]) for dtype, names in _LACKING.items() for name in names.split()
)
