"""Record what tf.train's optimizers and decay schedules compute. Runs on TensorFlow 1.15."""

import inspect
import json
from pathlib import Path

import numpy as np
import tensorflow as tf

FOLDER = Path(__file__).parents[2] / "tests/fixtures/optim"
STEPS, ROWS, COLUMNS, LOOKUPS = 100, 7, 5, 4
PENALTIES = {"l1_regularization_strength": 0.002, "l2_regularization_strength": 0.05}

# name: (optimizer, rate, its other arguments)
CASES = {
    "gradient_descent": ("GradientDescent", 0.1, {}),
    "momentum": ("Momentum", 0.1, {"momentum": 0.9}),
    "momentum_zero": ("Momentum", 0.1, {"momentum": 0.0}),
    "nesterov": ("Momentum", 0.1, {"momentum": 0.8, "use_nesterov": True}),
    "adam": ("Adam", 0.001, {}),
    "adam_epsilon": ("Adam", 0.001, {"epsilon": 1e-3}),
    "adam_betas": ("Adam", 0.01, {"beta1": 0.5, "beta2": 0.9}),
    "rmsprop": ("RMSProp", 0.01, {}),
    "rmsprop_momentum": ("RMSProp", 0.01, {"decay": 0.8, "momentum": 0.9, "epsilon": 1e-4}),
    "rmsprop_centered": ("RMSProp", 0.01, {"decay": 0.7, "momentum": 0.5, "centered": True}),
    "adagrad": ("Adagrad", 0.1, {}),
    "adagrad_small_start": ("Adagrad", 0.01, {"initial_accumulator_value": 1e-4}),
    "adadelta": ("Adadelta", 1.0, {}),
    "adadelta_rho": ("Adadelta", 1.0, {"rho": 0.8, "epsilon": 1e-5}),
    "adagrad_da": ("AdagradDA", 0.1, {}),
    "adagrad_da_penalties": (
        "AdagradDA",
        0.1,
        dict(
            PENALTIES,
            l1_regularization_strength=5e-4,
            initial_gradient_squared_accumulator_value=0.01,
        ),
    ),
    "ftrl": ("Ftrl", 0.1, {}),
    "ftrl_penalties": ("Ftrl", 0.1, dict(PENALTIES, l1_regularization_strength=0.05)),
    "ftrl_shrinkage": ("Ftrl", 0.1, dict(PENALTIES, l2_shrinkage_regularization_strength=0.03)),
    "ftrl_power": ("Ftrl", 0.1, {"learning_rate_power": -0.3, "initial_accumulator_value": 0.0}),
    "proximal_descent": ("ProximalGradientDescent", 0.1, {}),
    "proximal_descent_penalties": (
        "ProximalGradientDescent",
        0.1,
        dict(PENALTIES, l1_regularization_strength=0.02),
    ),
    "proximal_adagrad": ("ProximalAdagrad", 0.1, {}),
    "proximal_adagrad_penalties": (
        "ProximalAdagrad",
        0.1,
        dict(PENALTIES, l1_regularization_strength=0.02),
    ),
}

SCHEDULES = [
    *(
        (name, {"decay_steps": 7, "decay_rate": 0.6, "staircase": staircase})
        for name in ("exponential_decay", "natural_exp_decay", "inverse_time_decay")
        for staircase in (False, True)
    ),
    ("piecewise_constant", {"boundaries": [0, 10, 25], "values": [1.0, 0.5, 0.1, 0.2]}),
    ("polynomial_decay", {"decay_steps": 30}),
    ("polynomial_decay", {"decay_steps": 30, "end_learning_rate": 0.02, "power": 0.5}),
    ("polynomial_decay", {"decay_steps": 12, "power": 2.0, "cycle": True}),
    ("cosine_decay", {"decay_steps": 30}),
    ("cosine_decay", {"decay_steps": 30, "alpha": 0.2}),
    ("cosine_decay_restarts", {"first_decay_steps": 3}),
    ("cosine_decay_restarts", {"first_decay_steps": 8, "t_mul": 1.0, "m_mul": 0.5, "alpha": 0.1}),
    ("cosine_decay_restarts", {"first_decay_steps": 5, "t_mul": 1.5, "m_mul": 0.9}),
    ("linear_cosine_decay", {"decay_steps": 30}),
    ("linear_cosine_decay", {"decay_steps": 30, "num_periods": 2.0, "alpha": 0.1, "beta": 0.01}),
    ("noisy_linear_cosine_decay", {"decay_steps": 30, "initial_variance": 0.0, "alpha": 0.1}),
]


def make_inputs():
    random = np.random.RandomState(0)
    return {
        "start": random.normal(0, 0.1, (ROWS, COLUMNS)).astype("f"),
        "dense": random.normal(0, 0.01, (STEPS, ROWS, COLUMNS)).astype("f"),
        "sparse": random.normal(0, 0.01, (STEPS, LOOKUPS, COLUMNS)).astype("f"),
        "rows": random.randint(0, ROWS - 1, (STEPS, LOOKUPS)),  # they repeat; the last never comes
        "rate_factors": np.repeat([1.0, 0.3, 2.0, 0.1], STEPS // 4) * np.linspace(1, 0.5, STEPS),
    }


def train(kind, rate, arguments, inputs, layout):
    """Return the weight and slots half-way and at the end, and the slots' names in their order."""
    tf.reset_default_graph()
    weight = tf.Variable(inputs["start"], name="w")
    step = tf.placeholder(tf.int64, [])
    gradient = tf.gather(inputs[layout], step)
    if layout == "sparse":
        gradient = tf.IndexedSlices(gradient, tf.gather(inputs["rows"], step), tf.shape(weight))
    if kind == "AdagradDA":
        arguments = dict(arguments, global_step=step)
    rates = (rate * inputs["rate_factors"]).astype("f")
    optimizer = getattr(tf.train, kind + "Optimizer")(tf.gather(rates, step), **arguments)
    update = optimizer.apply_gradients([(gradient, weight)])
    slots = {name: optimizer.get_slot(weight, name) for name in optimizer.get_slot_names()}
    slot_names = sorted(slots, key=lambda name: slots[name].op.name)
    states = []
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for index in range(STEPS):
            session.run(update, {step: index})
            if index + 1 in (STEPS // 2, STEPS):
                states.append(session.run([weight] + [slots[name] for name in slot_names]))
    return np.array(states), slot_names, optimizer.get_name()


def signature(kind):
    """The optimizer's arguments in their order, each with its default if it has one."""
    parameters = inspect.signature(getattr(tf.train, kind + "Optimizer")).parameters.values()
    return [[p.name] if p.default is p.empty else [p.name, p.default] for p in parameters]


def sample(name, arguments, steps):
    tf.reset_default_graph()
    tf.set_random_seed(0)
    step = tf.placeholder(tf.int32, [])
    leading = [step] if name == "piecewise_constant" else [0.1, step]
    rate = getattr(tf.train, name)(*leading, **arguments)
    with tf.Session() as session:
        return np.array([session.run(rate, {step: index}) for index in steps])


def main():
    arrays = make_inputs()
    cases = {}
    for name, (kind, rate, arguments) in CASES.items():
        for layout in ("dense", "sparse"):
            states, slot_names, tf_name = train(kind, rate, arguments, arrays, layout)
            arrays[f"{name}/{layout}"] = states
        cases[name] = {
            "optimizer": kind + "Optimizer",
            "rate": rate,
            "arguments": arguments,
            "slot_names": slot_names,
            "tf_name": tf_name,
        }
    for index, (name, arguments) in enumerate(SCHEDULES):
        arrays[f"schedule/{index}"] = sample(name, arguments, range(50))
    noisy = sample("noisy_linear_cosine_decay", {"decay_steps": 30}, [9] * 4000)
    index = {
        "cases": cases,
        "signatures": {kind + "Optimizer": signature(kind) for kind, _, _ in CASES.values()},
        "schedules": SCHEDULES,
        "noise_at_step_9": {"mean": float(noisy.mean()), "std": float(noisy.std())},
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(FOLDER / "recorded.npz", **arrays)
    (FOLDER / "recorded.json").write_text(json.dumps(index) + "\n")


if __name__ == "__main__":
    main()
