"""Published models, with no op left to PyTorch."""

import copy
from pathlib import Path
from typing import Any

import pytest
import timm
import torch
from checks import assert_near, native
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

pytestmark = pytest.mark.hub
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
# Dynamo compiles the first for its sizes and the second for any, so the third compiles nothing.
SHAPES = [(1, 12), (3, 37), (2, 70)]


def tokens(shape: tuple[int, int]) -> dict[str, torch.Tensor]:
    """Random tokens, with the end of the last row as padding."""
    mask = torch.ones(shape, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(1000, 20000, shape), "attention_mask": mask}


def check_model(model: Any, field: str, calls: list[dict[str, Any]], **options: Any) -> None:
    compiled = native(model.eval(), **options)
    with torch.no_grad():
        for inputs in calls:
            assert_near(compiled(**inputs)[field], model(**inputs)[field])


def test_minilm() -> None:
    check_model(
        AutoModel.from_pretrained(MINILM), "last_hidden_state", [tokens(shape) for shape in SHAPES], freezing=True
    )


@pytest.mark.parametrize("device", ["sim:sm_90a", "sim:gfx942"])
def test_minilm_on_a_simulated_gpu(device: str) -> None:
    check_model(AutoModel.from_pretrained(MINILM), "last_hidden_state", [tokens((1, 8))], device=device)


def test_distilgpt2() -> None:
    check_model(AutoModelForCausalLM.from_pretrained(GPT), "logits", [tokens(shape) for shape in SHAPES], freezing=True)


def test_distilgpt2_generates_eagers_text() -> None:
    model, prompt = AutoModelForCausalLM.from_pretrained(GPT).eval(), torch.tensor([[464, 3139, 286, 4881, 318]])
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    model.forward = native(model.forward, dynamic=True)
    assert torch.equal(model.generate(prompt, max_new_tokens=6, do_sample=False), expected)


def test_t5_small() -> None:
    calls = [{**tokens((rows, n)), "decoder_input_ids": tokens((rows, n // 2))["input_ids"]} for rows, n in SHAPES]
    check_model(AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), "logits", calls)


def test_resnet18() -> None:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    compiled = native(model, freezing=True)
    with torch.no_grad():
        for shape in [(1, 3, 224, 224), (2, 3, 97, 128), (3, 3, 160, 75)]:
            assert_near(compiled(images := torch.randn(shape)), model(images))


def test_ten_training_steps_of_distilgpt2_follow_eager() -> None:
    # Evaluation mode turns dropout off.
    model, text = AutoModelForCausalLM.from_pretrained(GPT).eval(), tokens((2, 16))["input_ids"]

    # Without this, a warning breaks the graph.
    model.loss_type = "ForCausalLM"

    def losses(trained: Any, run: Any) -> list[float]:
        optimizer, seen = torch.optim.AdamW(trained.parameters(), 5e-5, fused=True), []
        for _ in range(10):
            optimizer.zero_grad()
            loss = run(input_ids=text, labels=text, use_cache=False).loss
            loss.backward()
            optimizer.step()
            seen.append(loss.item())
        return seen

    reference = copy.deepcopy(model)
    got, expected = losses(model, native(model)), losses(reference, reference)
    assert got == pytest.approx(expected, rel=1e-4)
    assert got[-1] < 0.7 * got[0]


def test_fine_tuning_distilgpt2_with_dropout_and_checkpoints_follows_eager() -> None:
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    text = AutoTokenizer.from_pretrained(GPT)(" ".join(words[:400]), return_tensors="pt").input_ids
    batches = text[0, :128].view(2, 2, 32)
    model = AutoModelForCausalLM.from_pretrained(GPT).train()
    model.gradient_checkpointing_enable()
    model.loss_type = "ForCausalLM"

    def losses(trained: Any, run: Any) -> torch.Tensor:
        optimizer, seen = torch.optim.AdamW(trained.parameters(), 5e-5, fused=True), []
        for step in range(20):
            optimizer.zero_grad()
            loss = run(input_ids=batches[step % 2], labels=batches[step % 2], use_cache=False).loss
            loss.backward()
            optimizer.step()
            seen.append(loss.item())
        return torch.tensor(seen)

    reference = copy.deepcopy(model)
    got, expected = losses(model, native(model)), losses(reference, reference)
    # The masks differ from eager's, so only the means of several steps agree.
    torch.testing.assert_close(got.view(5, 4).mean(1), expected.view(5, 4).mean(1), rtol=0, atol=0.25)
    assert got[-4:].mean() < got[:4].mean() - 2
