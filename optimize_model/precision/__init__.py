"""The lossy changes of precision: float16 and int8."""
