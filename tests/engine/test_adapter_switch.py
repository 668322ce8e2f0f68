"""The switch that sampling uses, against PEFT's own."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from etude.core.policy import ACTOR
from etude.engine.model.adapter_switch import AdapterSwitch

IDS = torch.tensor([[1, 2, 3]])


def adapted(**settings):
    """The second adapter is on other modules than the actor's, as a teacher's may be."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=8))
    peft = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], **settings), ACTOR)
    peft.add_adapter("other", LoraConfig(target_modules=["v_proj", "up_proj"]))
    peft.set_adapter(ACTOR)
    for name, weight in peft.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            torch.nn.init.normal_(weight)
    return peft.eval()


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_without_gradients_each_adapter_gives_what_it_gives_with_them(settings):
    peft = adapted(**settings)
    switch = AdapterSwitch(peft)

    def logits():
        with switch.to("other"):
            other = peft(IDS).logits
        with switch.off():
            bare = peft(IDS).logits
        return torch.stack([other, bare, peft(IDS).logits]).detach()

    expected, trained = logits(), [weight.requires_grad for weight in peft.parameters()]
    with torch.no_grad():
        assert torch.equal(logits(), expected)
    assert len(expected.unique(dim=0)) == 3
    assert [weight.requires_grad for weight in peft.parameters()] == trained


def test_sampling_does_not_walk_the_model_and_an_error_leaves_the_actor_in_use(monkeypatch):
    peft = adapted()
    switch, expected = AdapterSwitch(peft), peft(IDS).logits
    monkeypatch.setattr(torch.nn.Module, "named_modules", None)
    with torch.no_grad(), pytest.raises(KeyError), switch.to("other"), switch.off():
        raise KeyError
    monkeypatch.undo()
    assert torch.equal(peft(IDS).logits, expected)


def test_a_sharded_model_is_ready_for_a_backward_pass_in_any_block():
    peft = adapted()
    with torch.no_grad(), AdapterSwitch(peft, sharded=True).to("other"):
        trained = [name for name, weight in peft.named_parameters() if weight.requires_grad]
    assert trained and all(".other." in name for name in trained)
