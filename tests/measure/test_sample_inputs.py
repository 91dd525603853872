"""The user's own inputs in verification."""

import numpy as np
import pytest
from verifying import check, unary

from optimize_model.errors import InputError


def test_user_inputs_join_the_comparison(tmp_path):
    np.savez(path := tmp_path / "in.npz", x=np.float32([[1000]]))
    clipped = unary('k = Constant<value_float=100.0>() y = Clip(x, "", k)')
    assert check(unary("y = Identity(x)"), clipped).status == "passed"
    assert "in.npz" in check(unary("y = Identity(x)"), clipped, user_inputs=path).reason


def test_user_inputs_verify_a_model_that_accepts_no_others(tmp_path):
    np.savez(path := tmp_path / "in.npz", x=np.ones((997, 1), np.float32))
    picky = unary("s = Constant<value_ints=[1, 997]>() y = Reshape(x, s)")
    result = check(picky, picky, user_inputs=path)
    assert (result.status, result.samples) == ("passed", 1)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "cannot read"),
        (lambda path: path.write_bytes(b"text"), "not an .npz"),
        (lambda path: np.savez(path, x=np.array([{}], dtype=object)), "plain arrays"),
        (lambda path: np.savez(path, z=np.float32([[1]])), "no array for the input 'x'"),
        (lambda path: np.savez(path, x=np.float32([[1]]), z=1), "'z' is not an input"),
        (lambda path: np.savez(path, x=np.float64([[1]])), "is float64, but the model takes float32"),
        (lambda path: np.savez(path, x=np.float32([1])), "rejects these inputs"),
    ],
)
def test_bad_user_inputs_get_one_line(tmp_path, write, message):
    write(path := tmp_path / "in.npz")
    with pytest.raises(InputError, match=message) as caught:
        check(unary("y = Neg(x)"), unary("y = Neg(x)"), user_inputs=path)
    assert "\n" not in str(caught.value)
