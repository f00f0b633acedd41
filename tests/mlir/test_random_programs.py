"""Printing, parsing and morphing change no result, on programs that nobody chose."""

import pytest
from marks import slow_after

import stridewise as sw
from mlir.random_programs import random_program
from mlir.upstream import FORMS, assert_close, assert_round_trips


@pytest.mark.parametrize("first", slow_after(5, range(0, 200, 20)))
def test_each_form_verifies_upstream_and_gives_the_same_results(first, upstream):
    texts = []
    for seed in range(first, first + 20):
        program, arrays = random_program(seed)
        expected = sw.interpret(program, *arrays)
        for form in [None, *FORMS]:
            morphed = sw.morph(program, to=form) if form else program
            parsed = assert_round_trips(morphed)
            assert_close(sw.interpret(morphed, *arrays), expected, 0)
            assert_close(sw.interpret(parsed, *arrays), expected, 0)
            texts.append(f"// seed {seed}\n{morphed}")
    upstream.opt("// -----\n".join(texts), "--split-input-file")


@pytest.mark.parametrize("seed", slow_after(12, range(24)))
def test_upstream_runs_them_to_the_same_results(seed, upstream):
    program, arrays = random_program(seed)
    expected = sw.interpret(program, *arrays)
    assert_close(upstream.run(sw.morph(program, to=FORMS[seed % 3]), arrays, expected), expected, 0)


@pytest.mark.parametrize("seed", slow_after(10, range(40, 60)))
def test_what_upstream_makes_of_them_compiles_to_the_same_results(seed, upstream):
    program, arrays = random_program(seed)
    reworked = upstream.opt(program, "--linalg-generalize-named-ops", "--canonicalize", "--cse")
    assert_close(sw.compile(sw.parse(reworked))(*arrays), sw.interpret(program, *arrays), 0)
