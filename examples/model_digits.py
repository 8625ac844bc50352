"""A Model with two outputs: an LSTM reads each digit row by row, and also says if it is odd."""

import torch

import torchport
from torchport import metrics, nn
from torchport.demo import load_digits


class Reader(torchport.Model):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(nn.LSTMCell(8, 48))
        self.digit = nn.Dense(48, 10)
        self.odd = nn.Dense(48, 1)

    def forward(self, rows, training):
        summary = torch.dropout(self.rnn(rows), 0.1, training)
        return {"digit": self.digit(summary).softmax(-1), "odd": self.odd(summary).sigmoid()}


def main():
    torch.manual_seed(0)
    images, labels = load_digits()
    model = Reader()
    model.compile(
        optimizer="adam",
        learning_rate=0.01,
        loss={"digit": "sparse_categorical_crossentropy", "odd": "bce"},
        loss_weights={"odd": 0.5},
        metrics={"digit": ["acc"], "odd": ["acc", metrics.Precision(), metrics.Recall()]},
    )
    targets = {"digit": labels, "odd": labels % 2}
    history = model.fit(images, targets, batch_size=50, epochs=10, validation_split=0.2)
    for name, values in history.items():
        print(f"{name:<18}{values[0]:.3f} -> {values[-1]:.3f}")
    print("The last five are read as", model.predict(images[-5:])["digit"].argmax(-1))


if __name__ == "__main__":
    main()
