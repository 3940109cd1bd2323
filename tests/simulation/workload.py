"""A whole scenario from one seed. Each seed turns on only some features, so that the rare ones meet."""

from random import Random

from callboard.engine.policy import GuardedPolicy, Policy

from .library import BYTES_PER_CELL, KINDS, POISON
from .machine import Config, steep_tiles, step_seconds
from .requests import Request, cold_run
from .world import World

FEATURES = (
    *("groups", "pins", "priorities", "tenants", "salts", "private", "cancels", "deadlines", "slow readers"),
    *("scoring", "no tokens", "forcing", "stops", "time limits", "broken writers", "poison", "progress"),
    *("batches", "preparation", "invalid", "logprobs", "deferrals", "updates"),
)


class NewestFirst(Policy):
    """The opposite of the default, and it preempts whatever it may."""

    def rank(self, job):
        return (-job.serial,)

    def weight(self, tenant):
        return 1 + 20 * (tenant == "a")

    def preempts(self, waiting, running):
        return True

    def victim(self, candidates):
        return min(candidates, key=lambda job: job.serial)


def scenario(seed, new_world=World):
    random = Random(seed)
    config = _config(random)
    world = new_world(config, seed)
    workload = (_Contest if seed % 10 == 9 else _Workload)(random, config)
    for _ in range(random.randint(12, 30) if random.random() < 0.04 else random.randint(2, 7)):
        world.submit(workload.next_request())
    return world


def _config(random):
    pick, chance = random.choice, random.random
    kind, slowness = (
        pick(("attention", "attention", "attention", *KINDS, *KINDS[1:], "none")),
        pick((1, 1, 5, 40)),
    )
    efficient_batch, cells = pick((8, 16, 32)), pick((40, 64, 64, 100, 160, 400))
    return Config(
        kind=kind,
        slots=pick((1, 2, 2, 3, 4, 4, 6)),
        cells=cells,
        cache_ids=pick((1, 2, 4, 8)),
        max_batch=cells if kind == "none" else efficient_batch * pick((1, 2, 4)),
        efficient_batch=efficient_batch,
        window=pick((2, 8, 24)),
        gpu=chance() < 0.1,
        host_bytes=pick((0, 60, 1000)) * BYTES_PER_CELL,
        speculation=chance() < 0.6,
        step_budget=pick((0.02, 0.1, 1.0)),
        policy=GuardedPolicy(NewestFirst()) if chance() < 0.1 else Policy(),
        curve=random.choice((step_seconds, step_seconds, steep_tiles)),
        slowness=slowness,
        delay=pick((0, 0.001, 0.02)) * slowness,
        failing_decodes=frozenset(random.sample(range(1, 25), pick((0, 0, 0, 0, 1, 4)))),
        failing_copies=pick((0, 0, 0.3)),
        max_queue=pick((5, *[4096] * 9)),
        max_held_bytes=pick((150_000, 400_000, *[2**30] * 6)),
    )


class _Workload:
    def __init__(self, random, config):
        self._random, self._config = random, config
        self._rates = {feature: random.choice((0, 0, 0.15, 0.5)) for feature in FEATURES}
        self._rates["groups"] = random.choice((0, 0.25, 0.6))
        self._rates["poison"] /= 3
        self._rates["scoring"] /= 2
        self._rates["invalid"] /= 4
        self._rates["preparation"] *= 2
        # Short prompts with long answers get in together, and then outgrow the pool.
        self._wordy = random.random() < 0.15 and config.cells <= 100
        self._longest = 12 if self._wordy else min(config.cells, 100)
        self._pace = config.slowness * random.choice((0, 0.03, 0.1, 0.3))
        self._earlier = []
        self._time = 0.0

    def next_request(self):
        random = self._random
        self._time += self._pace * random.expovariate(1)
        prompt, boundaries = self._prompt()
        request = Request(prompt, at=self._time, boundaries=boundaries, max_tokens=0)
        self._add_scheduling(request)
        if self._config.kind != "none":
            self._add_generation(request)
        self._add_faults(request)
        self._add_preparation(request)
        self._earlier.append(request)
        return request

    def _has(self, feature):
        return self._random.random() < self._rates[feature]

    def _prompt(self):
        """A new prompt, an earlier one again, a branch of one, or its conversation's next turn."""
        random, start, boundaries = self._random, [], ()
        if self._earlier and random.random() < 0.65:
            earlier, relation = random.choice(self._earlier), random.random()
            if relation < 0.2:
                return earlier.prompt[:], earlier.boundaries
            if relation < 0.6:
                start = earlier.prompt[: random.randint(len(earlier.prompt) // 2, len(earlier.prompt))]
            else:
                start = earlier.prompt + cold_run(earlier)[1]
                boundaries = (*earlier.boundaries, len(start))
        fresh = random.randint(1, random.choice((6, 24, self._longest)))
        # With few different tokens, prompts agree by chance and n-grams guess wrongly.
        prompt = (start + random.choices(range(random.choice((3, POISON))), k=fresh))[: self._longest]
        return prompt, tuple(end for end in boundaries if end <= len(prompt))

    def _add_scheduling(self, request):
        random = self._random
        if self._has("priorities"):
            request.priority = random.choice((-2, -1, 1, 3))
        if self._has("tenants"):
            request.tenant = random.choice("abc")
        if self._has("deadlines"):
            request.timeout = self._config.slowness * random.expovariate(3)
        if self._has("updates"):
            *times, last = sorted(
                self._config.slowness * random.expovariate(6) for _ in range(random.randint(2, 5))
            )
            changes = [
                (at, random.choice((None, -1, 0, 3)), random.choice((None, True, False))) for at in times
            ]
            request.updates = (*changes, (last, None, False))

    def _add_generation(self, request):
        random, config = self._random, self._config
        if not self._has("no tokens"):
            del request.prompt[config.cells - 1 :]
            wanted = (
                random.randint(34, 60)
                if random.random() < (0.6 if self._wordy else 0.04)
                else random.randint(1, 8)
            )
            request.max_tokens = min(wanted, config.cells - len(request.prompt))
        request.n = random.choice((2, 2, 3, 5)) if self._has("groups") and request.max_tokens < 45 else 1
        if request.n > 1 and request.max_tokens <= 3 and random.random() < 0.3:
            request.n = 4 * config.slots + 1
        request.slot = random.randrange(config.slots) if self._has("pins") else None
        request.cache_salt = random.choice("xy") if self._has("salts") else ""
        request.cache_prompt = not self._has("private")
        request.scores_prompt = self._has("scoring") and len(request.prompt) * request.n < 60
        request.progress = self._has("progress")
        request.shares_reader = bool(self._earlier) and random.random() < 0.2
        request.quotes = random.choice((0, 0.8, 1))
        request.alphabet = random.choice((2, POISON))
        request.forces = random.choice((3, 12)) if self._has("forcing") else 0
        request.logprobs = self._has("logprobs")
        if self._has("deferrals"):
            request.deferral_seconds = config.slowness * random.choice((0.01, 0.2))
        request.stops = 0.1 if self._has("stops") else 0
        if self._has("deadlines") and request.max_tokens:
            request.first_token_timeout = config.slowness * random.expovariate(3)
        if self._has("time limits"):
            request.max_generation_time = config.slowness * random.expovariate(10)
        if self._has("slow readers"):
            request.reader_away = config.slowness * random.expovariate(1)

    def _add_preparation(self, request):
        random = self._random
        if self._has("preparation"):
            seconds = self._config.slowness * random.choice((0.001, 0.02, 0.2))
            request.preparation = tuple(seconds * random.random() for _ in range(random.choice((1, 3, 12))))
            request.weight = random.choice((0, 1000, 30_000))
        request.invalid = self._has("invalid")
        if (
            self._has("batches")
            and self._earlier
            and not (self._earlier[-1].joins_batch and self._config.max_queue < 100)
        ):
            request.joins_batch = True
            for name in ("at", "n", "priority", "tenant", "timeout", "first_token_timeout", "updates"):
                setattr(request, name, getattr(self._earlier[-1], name))

    def _add_faults(self, request):
        random = self._random
        if self._has("cancels"):
            request.cancel_after = self._config.slowness * random.choice((0, 0.05, 0.5)) * random.random()
        elif self._has("cancels"):
            request.cancel_at = (random.choice(("planned", "decoding", "decoded")), random.randrange(5))
        if self._has("broken writers") and self._config.kind != "none":
            method = random.choice(("new", "score", "sample", "sample", "drain", "end"))
            request.breaks = (method, 0 if method in ("new", "end") else random.randrange(4))
        if self._has("poison"):
            request.prompt[random.randrange(len(request.prompt))] = POISON


class _Contest(_Workload):
    """One caller floods the engine, and the next request is of another tenant or more urgent."""

    def __init__(self, random, config):
        super().__init__(random, config)
        self._rates |= {"updates": 0, "priorities": 0, "tenants": 0, "preparation": random.choice((0, 1))}
        self._rival = random.choice(({"tenant": "a"}, {"tenant": "a"}, {"priority": -1}))
        self._flood = random.choice((1, 1, 5))

    def _add_scheduling(self, request):
        super()._add_scheduling(request)
        for name, value in self._rival.items() if len(self._earlier) == self._flood else ():
            setattr(request, name, value)

    def _add_generation(self, request):
        super()._add_generation(request)
        if len(self._earlier) < self._flood and not request.scores_prompt:
            request.n = 6 * self._config.slots // self._flood + 1
            request.max_tokens = min(request.max_tokens, 3)
