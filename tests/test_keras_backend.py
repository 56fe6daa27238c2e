"""Keras on another backend than torch runs as written, with one message on how to switch."""

import pytest
from launching import python, run, write

ON_JAX = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
FIT = """
    import keras, numpy
    keras.utils.set_random_seed(0)
    print(keras.layers.Layer(name="first").get_config())
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    print(model.fit(numpy.ones((64, 4)), numpy.ones(64), epochs=2, verbose=0).history)
"""
MOCK = """
    from types import SimpleNamespace

    class Layer:
        def __init__(self, units):
            self.scale = 1 / units
        def __call__(self, x):
            return x * self.scale

    backend = SimpleNamespace(backend=lambda: {backend!r})
    layers = SimpleNamespace(Layer=Layer)
    __version__ = {version!r}
"""
USE = "import keras\nfor units in (1, 2):\n    print(keras.layers.Layer(units)(4))\n"


def write_mock(folder, backend="tensorflow", version="3.12.0"):
    write(folder, "keras.py", MOCK.format(backend=backend, version=version))


def advice(outcome):
    return [line for line in outcome.stderr.splitlines() if "Keras is running on" in line]


def test_jax_under_run_and_doctor(tmp_path):
    write(tmp_path, "job.py", FIT)
    plain = python(tmp_path, "job.py", env=ON_JAX)
    assert "loss" in plain.stdout, plain.stderr
    for verb in ("run", "doctor"):
        outcome = python(tmp_path, "-m", "paceline", verb, "job.py", env=ON_JAX)
        assert (outcome.status, outcome.stdout) == (0, plain.stdout)
        (message,) = advice(outcome)
        assert "on JAX" in message and "set KERAS_BACKEND=torch" in message
        assert outcome.stderr.count("paceline:") == {"run": 1, "doctor": 2}[verb]
    verdict = outcome.stderr.partition(message)[2]
    assert "nothing was measured" in verdict and "Keras ran on JAX" in verdict
    assert "PYTHONPATH" not in verdict


@pytest.mark.parametrize("version", ["2.15.0", "3.12.0"])
@pytest.mark.parametrize("verb", ["run", "doctor"])
def test_tensorflow(tmp_path, verb, version):
    write_mock(tmp_path, version=version)
    write(tmp_path, "job.py", USE)
    outcome = python(tmp_path, "-m", "paceline", verb, "job.py")
    (message,) = advice(outcome)
    assert (outcome.status, outcome.stdout) == (0, "4.0\n2.0\n")
    assert "on TensorFlow" in message
    assert ("install Keras 3" in message) == (version == "2.15.0")


@pytest.mark.parametrize(("backend", "script"), [("torch", USE), ("tensorflow", "import keras")])
def test_nothing_is_said_on_torch_or_of_a_mere_import(tmp_path, backend, script):
    write_mock(tmp_path, backend)
    write(tmp_path, "job.py", script)
    assert run(tmp_path, "job.py").stderr == ""


def test_a_model_made_before_enable_is_noticed_and_keras_is_put_back(tmp_path):
    write_mock(tmp_path)
    script = """
        import keras, paceline
        layer, before = keras.layers.Layer(2), dict(vars(keras.layers.Layer))
        paceline.enable()
        paceline.enable()
        print(layer(4), layer(4), vars(keras.layers.Layer) == before)
    """
    write(tmp_path, "job.py", script)
    outcome = python(tmp_path, "job.py")
    assert (outcome.stdout, len(advice(outcome))) == ("2.0 2.0 True\n", 1)


@pytest.mark.parametrize("start", ["sys.stderr = None", "sys.stderr.close()"])
def test_a_script_without_standard_error_is_not_disturbed(tmp_path, start):
    write_mock(tmp_path)
    write(tmp_path, "job.py", f"import sys\n{start}\n", USE)
    outcome = run(tmp_path, "job.py")
    assert (outcome.status, outcome.stdout) == (0, "4.0\n2.0\n")


def test_the_first_layers_error_has_pythons_traceback(tmp_path):
    write_mock(tmp_path)
    write(tmp_path, "job.py", "import keras\nkeras.layers.Layer(0)\n")
    plain, paced = python(tmp_path, "job.py"), run(tmp_path, "job.py")
    assert "ZeroDivisionError" in plain.stderr
    assert paced.stderr.splitlines() == [*advice(paced), *plain.stderr.splitlines()]
