"""RLHF from scratch on PyTorch. The training loops are the train_*.py scripts.

The files in this package are the algorithm. Read them in this order:

    model.py        the transformer
    batch.py        rows of ids, packed with no padding
    logits.py       each response token's log-prob
    sampler.py      sampling, with a KV cache
    losses.py       the losses of SFT, reward models and DPO
    ppo.py          token rewards, GAE, the clipped losses and the KL controller
    critic.py       the value of each state
    ema.py          the average of the weights
    optim.py        one update, on DDP
    distributed.py  sharing a batch's passes between processes

Its folders are support. A module imports only from its own layer and from those to the left:

    kernels, the algorithm, common, tokenizer, pretrained, data, rewards, run, exact, commands
"""

__version__ = "0.1.0"
