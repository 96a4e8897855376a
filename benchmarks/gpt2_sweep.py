"""A clean sweep of 70 tests of a small GPT-2 with random weights. benchmarks/cuda.py times it."""

import copy

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

VOCABULARY = 8192


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config).eval()


def tokens(batch, length):
    return torch.randint(1, VOCABULARY, (batch, length))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [32, 64, 128, 256, 512])
@pytest.mark.parametrize("batch", [1, 2, 4, 8])
def test_forward_against_the_cpu(reference, batch, length, dtype):
    ids = tokens(batch, length)
    with torch.no_grad():
        logits = copy.deepcopy(reference).to("cuda", dtype)(ids.cuda()).logits
        torch.testing.assert_close(logits.float().cpu(), reference(ids).logits, atol=0.2, rtol=0.1)


@pytest.mark.parametrize("length", [64, 128, 256, 512])
@pytest.mark.parametrize("batch", [2, 4, 8])
def test_training_steps(reference, batch, length):
    model = copy.deepcopy(reference).cuda().train()
    optimizer, ids = torch.optim.AdamW(model.parameters()), tokens(batch, length).cuda()
    losses = []
    for _ in range(4):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("new", [8, 16, 32])
@pytest.mark.parametrize("batch", [1, 2, 4, 8])
def test_generate(reference, batch, new):
    model, ids = copy.deepcopy(reference).to("cuda", torch.bfloat16), tokens(batch, 16).cuda()
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new, pad_token_id=0
    )
    assert out.shape == (batch, 16 + new)


@pytest.mark.parametrize("length", [128, 512])
@pytest.mark.parametrize("batch", [4, 8, 16])
def test_pinned_loader(reference, batch, length):
    model = copy.deepcopy(reference).cuda()
    loader = torch.utils.data.DataLoader(tokens(8 * batch, length), batch_size=batch, pin_memory=True)
    with torch.no_grad():
        assert all(model(ids.cuda(non_blocking=True)).logits.isfinite().all() for ids in loader)
