"""On-policy distillation, written on public names alone."""

import tiny
from helpers import final_state, lines, small_run

import etude
from etude import Example, Role, losses


class ForwardKl(losses.Loss):
    imitates = True

    def __call__(self, batch):
        kl = (batch.teacher_logprob.exp() * (batch.teacher_logprob - batch.top_k_logprob)).sum(1)
        return (batch.weight * kl).sum(), {}


def distil(session):
    for ctx in session.steps():
        turns = [ctx.tokens(turn) for episode in ctx.rollout(4) for turn in episode.turns]
        taught = ctx.top_k("teacher", turns, 8)
        units = [[Example(turn, top_k=top)] for turn, top in zip(turns, taught, strict=True)]
        (batch,) = ctx.batches([units], ForwardKl())
        ctx.metrics["teacher_kl"] = ctx.update("actor", batch)["loss"]
        ctx.metrics["teacher_width"] = ctx.hidden_states("teacher", turns)[0].shape[1]


def test_a_loop_distils_a_larger_model_and_resumes():
    teacher = Role("teacher", model=tiny.model("mistral", hidden_size=48), trained=False)
    roles = [Role("actor", learning_rate=0.02), teacher]

    def settings(out, steps):
        given = small_run(out, steps=steps, **{"optim.warmup_steps": 0})
        return {key: value for key, value in given.items() if not key.startswith("method")}

    etude.train_with(distil, roles=roles, **settings("whole", 8))
    steps = lines("whole/metrics.jsonl")
    assert steps[-1]["teacher_kl"] < 0.7 * steps[0]["teacher_kl"] and steps[0]["teacher_width"] == 48
    etude.train_with(distil, roles=roles, **settings("parts", 4))
    etude.train_with(distil, roles=roles, resume="parts", steps=8)
    assert final_state("parts") == final_state("whole")
    assert etude.evaluate("whole").episodes
