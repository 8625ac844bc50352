"""Feature columns and canned estimators, written once for both libraries.

The recorder and the tests each pass a `library` with the same few names. In the data, a list of
lists is a feature whose rows differ in length, which TensorFlow gets as a SparseTensor.
"""

import numpy as np

BATCH, FIRST_STEPS, NEXT_STEPS, EVAL_ROWS = 8, 5, 10, 21
ROWS = BATCH * (FIRST_STEPS + NEXT_STEPS)
CITIES = ["Oslo", "Lima", "Zürich", "東京", "New York", "Accra"]
VOCABULARIES = {
    "cities.txt": "Lima\r\nZürich\r\nNew York\r\n東京\r\nOslo",
    "codes.txt": "7\n-3\n10000000000\n",
}


def make_data(rows=ROWS, seed=0):
    """Features, and labels by kind."""
    random = np.random.RandomState(seed)

    def pick(choices, *shape):
        return np.array(choices, object)[random.randint(len(choices), size=(rows, *shape))]

    def ragged(choices, most):
        return [list(row[: random.randint(most + 1)]) for row in pick(choices, most)]

    items = [f"item{number}" for number in range(12)]
    features = {
        "age": random.randint(15, 70, rows).astype(np.float32),
        "point": random.randn(rows, 2).astype(np.float32),
        "grid": random.randn(rows, 2, 2).astype(np.float32),
        "visits": random.randint(0, 4, (rows, 1)).astype(np.int64),
        "city": pick([*CITIES, ""]),
        "Zone.id": random.randint(-1, 5, rows).astype(np.int64),
        "code": pick([7, -3, 10**10, -1, 0, 42], 2).astype(np.int64),
        "pair": pick(["a", "b", "", "c" * 70], 3),
        "seen": ragged([*items, ""], 4),
        "bought": ragged(items, 2),
        "slots": ragged([0, 1, 2, 3, 9, -1], 3),
        "weight": random.uniform(0, 2, rows).astype(np.float32),
    }
    features["ratings"] = [
        [[-0.5, 0.0, 0.25, 1.0, 1.5][random.randint(5)] for _ in row] for row in features["seen"]
    ]
    features["shares"] = np.where(features["pair"] == "", 0, random.uniform(0.1, 1, (rows, 3)))
    features["shares"] = features["shares"].astype(np.float32)
    for number in range(30):
        features[f"in/f_{number}"] = np.roll(features["point"][:, number % 2], number) / 4
    score = features["point"].sum(1) + (features["city"] == "Lima")
    labels = {
        "binary": (score > 0).astype(np.int64),
        "yes_no": np.where(score > 0, "yes", "no").astype(object),
        "classes": np.digitize(score, [-0.5, 0.7]).astype(np.int64)[:, None],
        "sizes": np.array(["S", "M", "L"], object)[np.digitize(score, [-0.5, 0.7])],
        "amount": score.astype(np.float32),
        "amounts": np.stack([score, features["age"] / 50], 1).astype(np.float32),
    }
    return features, labels


def make_columns(library, folder):
    """Columns by a short name. `folder` holds the files of `VOCABULARIES`."""
    fc, c = library.feature_column, {}
    cities = str(folder / "cities.txt")
    c["age"] = fc.numeric_column("age", normalizer_fn=lambda x: (x - 40) / 20)
    c["point"] = fc.numeric_column("point", shape=2)
    c["grid"] = fc.numeric_column("grid", shape=[2, 2])
    c["visits"] = fc.numeric_column("visits", dtype=library.int64, default_value=0)
    c["decade"] = fc.bucketized_column(c["age"], [-1.0, -0.5, 0.1, 0.5, 1])
    c["quadrant"] = fc.bucketized_column(c["point"], [0.0, 0.7])
    c["city"] = fc.categorical_column_with_vocabulary_list("city", CITIES[:4])
    c["city_oov"] = fc.categorical_column_with_vocabulary_list("city", CITIES[:3], None, -1, 3)
    c["city_default"] = fc.categorical_column_with_vocabulary_list("city", CITIES[:3], None, 1)
    c["city_file"] = fc.categorical_column_with_vocabulary_file("city", cities, num_oov_buckets=2)
    c["city_top"] = fc.categorical_column_with_vocabulary_file("city", cities, vocabulary_size=2)
    c["code_file"] = fc.categorical_column_with_vocabulary_file(
        "code", str(folder / "codes.txt"), dtype=library.int64, num_oov_buckets=4
    )
    c["code_list"] = fc.categorical_column_with_vocabulary_list("code", [42, 10**10, 0])
    c["code_hash"] = fc.categorical_column_with_hash_bucket("code", 11, dtype=library.int64)
    c["zone"] = fc.categorical_column_with_identity("Zone.id", 5)
    c["slots"] = fc.categorical_column_with_identity("slots", 4, default_value=2)
    c["pair"] = fc.categorical_column_with_hash_bucket("pair", 7)
    c["seen"] = fc.categorical_column_with_hash_bucket("seen", 20)
    c["bought"] = fc.categorical_column_with_hash_bucket("bought", 20)
    c["known"] = fc.categorical_column_with_vocabulary_list("seen", ["item3", "item1", "item8"])
    c["rated"] = fc.weighted_categorical_column(c["seen"], "ratings")
    c["known_rated"] = fc.weighted_categorical_column(c["known"], "ratings")
    c["shared"] = fc.weighted_categorical_column(c["pair"], "shares")
    c["dense_cross"] = fc.crossed_column(["pair", "city", "code"], 23)
    c["mixed_cross"] = fc.crossed_column(["city", "seen", c["decade"]], 31)
    c["id_cross"] = fc.crossed_column([c["quadrant"], c["city"], c["slots"]], 17, hash_key=12345)
    c["nested_cross"] = fc.crossed_column([c["id_cross"], "bought"], 29)
    return c


def make_dense_layers(library, c):
    """Lists of columns for `DenseFeatures`, by name."""
    fc = library.feature_column
    numeric = ["age", "point", "grid", "visits"]
    layers = {"numeric": [c[name] for name in [*numeric, "decade", "quadrant"]]}
    for name in sorted(c.keys() - set(numeric)):
        layers[name] = [fc.indicator_column(c[name])]
    for combiner in ("mean", "sum", "sqrtn"):
        layers[combiner] = [
            fc.embedding_column(c[name], 3, combiner, max_norm=most)
            for name, most in [
                ("rated", None),
                ("code_list", 0.8),
                ("shared", None),
                ("slots", 0.7),
                ("city", None),
                ("quadrant", None),
            ]
        ]
    layers["unknown_ids"] = [fc.embedding_column(c["known_rated"], 2)]
    layers["one_table"] = [*fc.shared_embedding_columns([c["seen"], c["bought"]], 2), c["age"]]
    return layers


def make_estimators(library, c):
    """By name: the class's name, its arguments and the kind of its labels."""
    fc, optimizer = library.feature_column, library.optimizer
    wide = [c[name] for name in ("age", "decade", "city", "zone", "rated", "mixed_cross")]
    deep = [c["point"], c["decade"], fc.indicator_column(c["city_oov"])]
    deep += [fc.embedding_column(c["seen"], 3), fc.embedding_column(c["zone"], 2)]
    tied = fc.shared_embedding_columns([c["seen"], c["bought"]], 2, "sqrtn")
    many = [fc.numeric_column(f"in/f_{number}") for number in range(30)]
    slashed = fc.embedding_column(fc.bucketized_column(many[1], [-0.1, 0.1]), 2)
    return {
        "linear_many": ("LinearRegressor", {"feature_columns": many}, "amount"),
        "combined_tied": (
            "DNNLinearCombinedClassifier",
            {
                "linear_feature_columns": [*tied, slashed],
                "linear_optimizer": "SGD",
                "dnn_feature_columns": [*tied, slashed, many[10], many[2]],
                "dnn_optimizer": optimizer("ProximalAdagradOptimizer", learning_rate=0.1),
                "dnn_hidden_units": [3],
                "dnn_activation_fn": None,
            },
            "binary",
        ),
        "combined_decay": (
            "DNNLinearCombinedRegressor",
            {
                "linear_feature_columns": [c["point"]],
                "linear_optimizer": library.decaying("AdagradOptimizer", 0.1, 3, 0.5),
                "dnn_feature_columns": [c["age"]],
                "dnn_hidden_units": [2],
            },
            "amount",
        ),
        "linear_v2": (
            "LinearRegressor",
            {"feature_columns": [c["point"], c["city"]], "loss_reduction": "sum_over_batch_size"},
            "amount",
        ),
        "linear_classifier": ("LinearClassifier", {"feature_columns": wide}, "binary"),
        "linear_regressor": (
            "LinearRegressor",
            {
                "feature_columns": [
                    *(c[name] for name in ("grid", "quadrant", "code_file", "known_rated")),
                    fc.embedding_column(c["pair"], 2),
                    fc.indicator_column(c["slots"]),
                ],
                "label_dimension": 2,
                "weight_column": "weight",
                "sparse_combiner": "sqrtn",
                "optimizer": optimizer(
                    "FtrlOptimizer", learning_rate=0.1, l1_regularization_strength=0.05
                ),
                "partitioner": library.partitioner(2),
            },
            "amounts",
        ),
        "linear_tied": (
            "LinearClassifier",
            {
                "feature_columns": [*tied, c["id_cross"], c["age"]],
                "label_vocabulary": ["no", "yes"],
                "optimizer": "RMSProp",
                "loss_reduction": "weighted_mean",
                "weight_column": "weight",
            },
            "yes_no",
        ),
        "dnn_classifier": (
            "DNNClassifier",
            {
                "hidden_units": [6, 6],
                "feature_columns": deep,
                "n_classes": 3,
                "label_vocabulary": ["S", "M", "L"],
                "weight_column": fc.numeric_column("weight", normalizer_fn=lambda x: x * x),
                "batch_norm": True,
            },
            "sizes",
        ),
        "dnn_regressor": (
            "DNNRegressor",
            {
                "hidden_units": [5],
                "feature_columns": [*tied, c["grid"], fc.embedding_column(c["city_file"], 2)],
                "optimizer": "Adam",
                "activation_fn": library.tanh,
                "loss_reduction": "weighted_sum_over_batch_size",
                "input_layer_partitioner": library.partitioner(3),
            },
            "amount",
        ),
        "dnn_momentum": (
            "DNNClassifier",
            {
                "hidden_units": [],
                "feature_columns": [
                    fc.embedding_column(c["rated"], 3, max_norm=0.6),
                    fc.embedding_column(c["code_hash"], 2, trainable=False),
                    fc.embedding_column(c["nested_cross"], 2, "sum"),
                    fc.indicator_column(c["shared"]),
                    c["visits"],
                ],
                "optimizer": optimizer("MomentumOptimizer", learning_rate=0.1, momentum=0.9),
                "weight_column": "visits",
                "loss_reduction": "weighted_sum_by_nonzero_weights",
            },
            "binary",
        ),
        "combined_classifier": (
            "DNNLinearCombinedClassifier",
            {
                "linear_feature_columns": [*wide, c["dense_cross"]],
                "dnn_feature_columns": [*deep, *tied],
                "dnn_hidden_units": [6, 4],
                "n_classes": 3,
                "input_layer_partitioner": library.partitioner(2),
            },
            "classes",
        ),
        "combined_regressor": (
            "DNNLinearCombinedRegressor",
            {
                "linear_feature_columns": [c["city_default"], c["slots"], c["code_list"]],
                "linear_optimizer": optimizer("AdamOptimizer", learning_rate=0.05, beta1=0.8),
                "linear_sparse_combiner": "mean",
                "dnn_feature_columns": deep,
                "dnn_optimizer": optimizer("AdamOptimizer", learning_rate=0.02),
                "dnn_hidden_units": [4],
                "batch_norm": True,
            },
            "amount",
        ),
    }


def take(features, rows):
    return {name: values[rows] for name, values in features.items()}
