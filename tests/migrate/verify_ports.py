"""Ports of the models that tools/record/verify.py and verify_tf2.py saved."""

import torch
from torch import nn

import torchport


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(2, 3, 3, padding=1)
        self.act = nn.ReLU(inplace=True)
        self.conv2 = torchport.nn.Conv2d(3, 4, 3, stride=2, padding="same")
        self.norm = nn.BatchNorm2d(4, eps=1e-3, momentum=0.01)
        self.pool = torchport.nn.AvgPool2d(3, 1, padding="same")
        self.flatten = nn.Flatten()
        self.dropout = nn.Dropout()
        self.fc = nn.Linear(64, 5)

    def forward(self, x):
        x = torch.relu(self.norm(self.conv2(self.act(self.conv1(x)))))
        return self.fc(self.dropout(self.flatten(self.pool(x))))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 3)
        self.rnn = nn.LSTM(3, 4, batch_first=True)
        self.fc = nn.Linear(4, 2)

    def forward(self, lengths, tokens):
        is_token = torch.arange(tokens.shape[1]) < lengths[:, None]
        scores = self.fc(self.rnn(self.embedding(tokens))[0] * is_token[..., None])
        return {"tags": scores.argmax(-1), "scores": scores}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 4, 3)
        self.norm = nn.BatchNorm1d(4, eps=1e-3, momentum=0.01)
        self.mean = nn.Linear(7, 2)
        self.gate = nn.Linear(7, 1)

    def forward(self, signal, extra):
        x = self.norm(self.conv(signal.transpose(1, 2)).relu())
        x = torch.cat([x.mean(-1), extra], 1)
        return self.mean(x), self.gate(x)
