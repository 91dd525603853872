"""Classes of operators that rules and facts treat alike."""


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Element by element, with one data input (any further inputs are scalars or give a type).
UNARY = _named(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu "
    "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid "
    "Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu ms.Gelu ms.QuickGelu core.Swish"
)
COMPARISONS = _named("Equal Greater GreaterOrEqual Less LessOrEqual")
# Element by element, with all inputs broadcast against each other.
BROADCASTING = COMPARISONS | _named(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
ELEMENTWISE = UNARY | BROADCASTING
COMMUTATIVE = _named("Add And Equal Mul Or Xor")
REDUCTIONS = _named(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
# These keep the elements and their order, and change only the shape.
RESHAPES = _named("Flatten Reshape Squeeze Unsqueeze")
LAYOUT = RESHAPES | {"Transpose"}
CONTROL_FLOW = _named("If Loop Scan")
NORMS = _named("LayerNormalization RMSNormalization")
RANDOM = _named("Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
