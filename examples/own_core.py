"""A core of your own: trained by rayexp, and then analysed as a plain torch module would be."""

import torch
from torch import nn

import rayexp


class LeakyRNN(nn.Module):
    """Its state can be any nest of tensors. This one has rates, and a slower trace of them."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.size, self.layer = hidden_size, nn.Linear(input_size + 2 * hidden_size, hidden_size)

    def initial_state(self, batch):
        return {"rate": torch.zeros(batch, self.size), "trace": torch.zeros(batch, self.size)}

    def forward(self, inputs, state):
        rate = self.layer(torch.cat([inputs, state["rate"], state["trace"]], 1)).tanh()
        return rate, {"rate": rate, "trace": state["trace"].lerp(rate, 0.3)}


if __name__ == "__main__":
    settings = {"model.core": "own_core:LeakyRNN", "model.hidden_size": 32, "stop.iterations": 24}
    run = rayexp.train("cartpole-ppo-gru", settings)
    print(rayexp.analyze(run, only="spectrum")["spectrum"].largest)
