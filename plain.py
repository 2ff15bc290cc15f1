"""MSARL in one file, with no speed tricks: two language models learn to use a tool together.

The Reasoner writes a program, a tool runs it, and the Helper says what the output means. The
Reasoner reads only the Helper's words, and then answers. Both learn from whether it was right.

    python plain.py                       # two small agents learn arithmetic, on a CPU
    python plain.py MODEL problems.jsonl  # any Llama, Qwen2 or Qwen3; saved in runs/plain
"""

import json
import math
import random
import re
import sys
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm, trange
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from sandbox import Sandbox


@dataclass
class Settings:
    steps: int = 100
    questions: int = 4  # in each step's batch
    m: int = 4  # trajectories for each question: each is a first turn, up to its call
    n: int = 4  # interpretations of each trajectory's first output
    max_calls: int = 1  # C, the cap on a leaf's tool calls
    temperature: float = 0.7
    otc: bool = False  # OTC (optimal tool calls) pays less for a right answer with needless calls
    updates: int = 1  # optimiser steps on each batch
    clip: tuple[float, float] = (0.8, 1.2)


class Agent:
    def __init__(self, name: str | Path, turn_tokens: int, lr: float = 1e-6) -> None:
        # The weights are fp32, because bf16 would round an update of 1e-6 away.
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        assert self.model.config.model_type in ("llama", "qwen2", "qwen3"), "not Llama or Qwen2/3"
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.optimiser = torch.optim.Adam(self.model.parameters(), lr)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.vocab_size = len(self.tokenizer)  # Qwen has spare logits that stand for no token
        self.turn_tokens = turn_tokens  # the most that it may write in one turn
        ends = self.model.generation_config.eos_token_id  # one id, or several
        self.end_ids = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}


# ---- 1. The KV cache: a token's keys and values never change, so compute them only once ----
def next_logits(agent: Agent, ids: list[int], cache: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
    """Read the new `ids`, add their keys and values to each layer's cache, and predict a token."""
    body = agent.model.model
    seen = cache[0][0].shape[2] if cache else 0
    positions = torch.arange(seen + len(ids), device=body.device)
    visible = positions <= positions[seen:, None]  # [new, seen + new]: no token sees a later one
    x = body.embed_tokens(torch.tensor([ids], device=body.device))  # [1, new, hidden]
    cos, sin = body.rotary_emb(x, positions[None, seen:])
    for number, layer in enumerate(body.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        heads = (1, len(ids), -1, attention.head_dim)
        q = attention.q_proj(normed).view(heads).transpose(1, 2)  # [1, heads, new, head size]
        k = attention.k_proj(normed).view(heads).transpose(1, 2)
        v = attention.v_proj(normed).view(heads).transpose(1, 2)
        if hasattr(attention, "q_norm"):  # Qwen3
            q, k = attention.q_norm(q), attention.k_norm(k)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        if seen:
            k = torch.cat([cache[number][0], k], dim=2)  # [1, heads, seen + new, head size]
            v = torch.cat([cache[number][1], v], dim=2)
        cache[number] = k, v
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return agent.model.lm_head(body.norm(x[0, -1]))[: agent.vocab_size]


@torch.no_grad()
def sample(agent: Agent, prompt: list[int], stop: str, temperature: float) -> list[int]:
    """New tokens, up to an end token, a match of the pattern `stop`, or the token limit."""
    room = min(agent.turn_tokens, agent.model.config.max_position_embeddings - len(prompt))
    cache: dict[int, tuple[Tensor, Tensor]] = {}
    ids: list[int] = []
    while len(ids) < room:
        logits = next_logits(agent, ids[-1:] if ids else prompt, cache)  # only what is unread
        probs = torch.softmax(logits / (temperature or 1), dim=-1)
        ids.append(int(probs.multinomial(1) if temperature else probs.argmax()))
        if ids[-1] in agent.end_ids or re.search(stop, agent.tokenizer.decode(ids)):
            break
    return ids


# ---- 2. The tool. To give the agents another one, rewrite `call_tool` ----
CALL = r"(?s)```python\n(.*?)\n```"  # the Reasoner is stopped here, before it can invent an output
REASONER_PROMPT = """Please integrate natural language reasoning with programs to solve the \
problem above, and put your final answer within \\boxed{}."""
HELPER_PROMPT = "Say briefly what the program's output means for the question."
get_sandbox = lru_cache(Sandbox)  # one sandbox starts at the first call, and serves them all


def call_tool(code: str) -> str:
    """The end of what a program prints. An error is output too, for the Helper to explain."""
    return get_sandbox(timeout=5.0).run(code).output.strip()[-400:]


# ---- 3. The tree ----
#   question -+- program -- output -+- interpretation 1 -- answer    Each path is a leaf, and the
#   (m times) |                     +- interpretation n -- answer    n from one fork are siblings.
#             +- an answer with no program                           Copied n times, to weigh alike.
class Row:
    """One sequence as an agent sees it. It reads every token, and is trained only on its own."""

    def __init__(self, agent: Agent, system: str, user: str) -> None:
        chat = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        options = dict(add_generation_prompt=True, enable_thinking=False, return_dict=False)
        self.ids = agent.tokenizer.apply_chat_template(chat, **options)
        self.own = [False] * len(self.ids)  # True where this agent sampled the token
        self.advantages: list[float] = []  # one for each own token

    def add(self, ids: list[int], own: bool) -> None:
        self.ids += ids  # as ids: text that is encoded again can come back as other tokens
        self.own += [own] * len(ids)

    def take_turn(self, agent: Agent, stop: str, temperature: float) -> str:
        ids = sample(agent, self.ids, stop, temperature)
        self.add(ids, own=True)  # with the end token, since stopping is a choice too
        return agent.tokenizer.decode(ids, skip_special_tokens=True)


@dataclass
class Leaf:
    reasoner: Row
    helper: list[Row] = field(default_factory=list)  # a new row for each call
    prose: str = ""  # what the Reasoner itself wrote outside code blocks
    call: re.Match[str] | None = None  # the program that its last turn ended with
    calls: int = 0
    before_fork: int = 0  # how many of the Reasoner's own tokens the siblings share
    truncated: bool = False
    reward: float = 0.0


def reason(agent: Agent, leaf: Leaf, settings: Settings, reply: str | None = None) -> None:
    """The Reasoner is given the reply to its last call, if there was one, and takes a turn."""
    if reply is not None:
        newline = "" if agent.tokenizer.decode(leaf.reasoner.ids[-1]).endswith("\n") else "\n"
        block = f"{newline}```output\n{reply}\n```\n"
        leaf.reasoner.add(agent.tokenizer.encode(block, add_special_tokens=False), own=False)
    text = leaf.reasoner.take_turn(agent, CALL, settings.temperature)
    leaf.call = re.search(CALL, text)
    leaf.prose += re.sub(r"(?s)```\w+\n.*?(```|$)", "", text)
    leaf.truncated = not leaf.call and leaf.reasoner.ids[-1] not in agent.end_ids


def grow_tree(reasoner: Agent, helper: Agent, question: str, settings: Settings) -> list[Leaf]:
    leaves = []
    for _ in range(settings.m):
        trunk = Leaf(Row(reasoner, REASONER_PROMPT, question))
        reason(reasoner, trunk, settings)
        trunk.before_fork = sum(trunk.reasoner.own)
        first_output = call_tool(trunk.call[1]) if trunk.call else ""
        for _ in range(settings.n):  # the only fork: a later call gets one interpretation
            leaf = deepcopy(trunk)
            while leaf.call and leaf.calls < settings.max_calls:
                output = call_tool(leaf.call[1]) if leaf.calls else first_output
                leaf.calls += 1
                # The Helper reads the raw output. The Reasoner is given only what it says of it.
                message = f"{question}\n{leaf.call[0]}\n```output\n{output}\n```\n"
                leaf.helper.append(Row(helper, HELPER_PROMPT, message))
                words = leaf.helper[-1].take_turn(helper, "```", settings.temperature)
                reason(reasoner, leaf, settings, reply=words.partition("```")[0].strip())
            if leaf.call:
                reason(reasoner, leaf, settings, reply="No calls are left. Finish without code.")
            leaves.append(leaf)
    return leaves


# ---- 4. The reward, and the two advantages ----
def is_correct(leaf: Leaf, truth: str) -> bool:
    """Is the ground truth in the Reasoner's own last box? (grade.py also knows that 0.5 is 1/2.)"""
    _, box, rest = leaf.prose.rpartition("\\boxed{")
    return bool(box) and rest.startswith(truth + "}") and not leaf.truncated


def otc_factor(calls: int, fewest: int, c: float = 3.0) -> float:
    """OTC-PO: 1 for the `fewest` calls that ever solved this question, and less for each extra."""
    if fewest == 0:
        return math.cos(math.pi * calls / (2 * calls + c))
    return math.sin(math.pi * calls / (calls + fewest))


def standardise(rewards: Tensor) -> Tensor:
    """GRPO's advantage, (R - mean) / std. Each group lies along the last dimension."""
    std, mean = torch.std_mean(rewards, dim=-1, correction=0, keepdim=True)
    return torch.where(std > 1e-6, (rewards - mean) / std, 0.0)  # equal rewards give exact zeros


def score(leaves: list[Leaf], truth: str, fewest: int, settings: Settings) -> int:
    """Give a tree's leaves rewards, and its own tokens advantages. Returns the new `fewest`."""
    right = [leaf for leaf in leaves if is_correct(leaf, truth)]
    fewest = min([fewest] + [leaf.calls for leaf in right])
    for leaf in right:
        leaf.reward = otc_factor(leaf.calls, fewest) if settings.otc else 1.0
    rewards = torch.tensor([leaf.reward for leaf in leaves]).view(settings.m, settings.n)
    # The Helper is compared only with its siblings. They read the same program and output, so it
    # is judged by its own words, and gets no credit or blame for the Reasoner's program.
    among_siblings = standardise(rewards)
    # The Reasoner is compared with all m * n leaves. Tokens that siblings share get their mean.
    among_all = standardise(rewards.flatten()).view(settings.m, settings.n)
    for number, leaf in enumerate(leaves):
        i, j = divmod(number, settings.n)  # trajectory i, sibling j
        after_fork = sum(leaf.reasoner.own) - leaf.before_fork
        leaf.reasoner.advantages = [among_all[i].mean().item()] * leaf.before_fork
        leaf.reasoner.advantages += [among_all[i, j].item()] * after_fork
        for row in leaf.helper:
            row.advantages = [among_siblings[i, j].item()] * sum(row.own)
    return fewest


# ---- 5. The clipped loss ----
def logprobs(agent: Agent, row: Row, temperature: float) -> Tensor:
    """log p of each own token, at the temperature that it was sampled with."""
    ids = torch.tensor(row.ids, device=agent.model.device)
    logits = agent.model(ids[None]).logits[0, :-1, : agent.vocab_size]  # position t predicts t + 1
    own, targets = row.own[1:], ids[1:]
    return -nn.functional.cross_entropy(logits[own] / temperature, targets[own], reduction="none")


def update(agent: Agent, rows: list[Row], settings: Settings) -> None:
    """Make own tokens likelier where their advantage is positive, and rarer where negative."""
    total_tokens = sum(sum(row.own) for row in rows)
    rows = [row for row in rows if any(row.advantages)]  # the rest have nothing to teach
    old_logprobs = [logprobs(agent, row, settings.temperature).detach() for row in rows]
    for _ in range(settings.updates):
        agent.optimiser.zero_grad()
        for row, old in zip(rows, old_logprobs):
            advantages = old.new_tensor(row.advantages)
            # At first every ratio is 1, so the losses sum to -mean(advantage), which is near zero.
            # The gradient is not: `old` is a constant, so the ratio has the gradient of log p.
            ratio = torch.exp(logprobs(agent, row, settings.temperature) - old)
            # If settings.updates > 1, the clip stops pushing a token that has moved far enough.
            gain = torch.minimum(ratio * advantages, ratio.clamp(*settings.clip) * advantages)
            loss = -gain.sum() / total_tokens
            loss.backward()
        nn.utils.clip_grad_norm_(agent.model.parameters(), max_norm=1.0, error_if_nonfinite=True)
        agent.optimiser.step()


# ---- 6. The loop. `problems` maps each question to its ground truth ----
def train(reasoner: Agent, helper: Agent, problems: dict[str, str], settings: Settings) -> None:
    held_out = random.sample(list(problems), min(100, len(problems) // 5))
    training = [question for question in problems if question not in held_out]
    fewest = dict.fromkeys(training, settings.max_calls)  # the fewest calls that solved each so far

    def evaluate() -> None:
        greedy = replace(settings, m=1, n=1, temperature=0.0)
        trees = [grow_tree(reasoner, helper, question, greedy) for question in tqdm(held_out)]
        right = sum(is_correct(leaf, problems[q]) for q, [leaf] in zip(held_out, trees))
        print(f"held out: {right} of {len(held_out)} right")

    evaluate()
    for step in trange(settings.steps):
        leaves = []
        for question in random.choices(training, k=settings.questions):
            tree = grow_tree(reasoner, helper, question, settings)
            fewest[question] = score(tree, problems[question], fewest[question], settings)
            leaves += tree
        update(reasoner, [leaf.reasoner for leaf in leaves], settings)
        update(helper, [row for leaf in leaves for row in leaf.helper], settings)
        tqdm.write(f"step {step}: reward {sum(leaf.reward for leaf in leaves) / len(leaves):.2f}")
    evaluate()


if __name__ == "__main__":
    set_seed(0)
    if len(sys.argv) == 1:  # these agents know the moves, but the Helper reads the wrong value
        reasoner = Agent(Path(__file__).parent / "docs/agents/reasoner", turn_tokens=40, lr=1e-4)
        helper = Agent(Path(__file__).parent / "docs/agents/helper", turn_tokens=20, lr=5e-4)
        problems = {}
        for a in range(3000, 5000):
            b = random.randrange(1111, 2000)
            values = {"sum": a + b, "difference": a - b, "product in thousands": a * b // 1000}
            asked = random.choice(list(values))
            problems[f"What is the {asked} of {a} and {b}?"] = str(values[asked])
        train(reasoner, helper, problems, Settings(steps=50, m=2, temperature=1.0))
    elif len(sys.argv) == 3:  # each line is like {"question": "2 + 2?", "answer": "4"}, or GSM8K's
        rows = map(json.loads, Path(sys.argv[2]).read_bytes().splitlines())
        problems = {row["question"]: str(row["answer"]).split("#### ")[-1] for row in rows}
        reasoner, helper = Agent(sys.argv[1], turn_tokens=1024), Agent(sys.argv[1], turn_tokens=96)
        train(reasoner, helper, problems, Settings())
        for role, agent in (("reasoner", reasoner), ("helper", helper)):
            agent.model.save_pretrained(f"runs/plain/{role}")
            agent.tokenizer.save_pretrained(f"runs/plain/{role}")
    else:
        sys.exit(__doc__)
