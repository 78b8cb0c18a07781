"""Sends conversations that share prefixes, and judges every answer."""

from baton.errors import BatonError, UnavailableError
from baton.router.generation import Generation
from baton.sampling import Sampling
from tests.simulation import model
from tests.simulation.device import BAD_GRAMMAR
from tests.simulation.nodes import MAX_LENGTH

_LONGEST_REPLY = 6
# What docs/reliability.md allows an accepted request to fail with, and how many lost workers that takes.
_EXCUSES = {"2 workers were lost while serving this request": 2, "the decode worker was lost, and no other took": 1}


class Clients:
    def __init__(self, world):
        self.open = {}  # by request: its router, its right reply, and the workers that its router had lost before it
        self.digest = 0  # of every answer and its time
        self._world, self._cancelled = world, set()
        self._histories = [[]]

    def send(self, router):
        """One prompt, at times for several choices."""
        random, earlier = self._world.random, self._world.random.choice(self._histories[-12:])
        prompt = earlier[: random.choice((0, random.randint(0, len(earlier)), len(earlier), len(earlier)))]
        prompt += [random.randrange(1, 50) for _ in range(random.randint(not prompt, random.choice((3, 24))))]
        prompt = prompt[: MAX_LENGTH - _LONGEST_REPLY]
        salt, priority = "x" * (random.random() < 0.1), random.choice((0, 0, 0, -1, 1))
        options = {"grammar": random.choice(("any", "any", BAD_GRAMMAR))} if random.random() < 0.05 else {}
        options |= {"prompt_logprobs": 0} if random.random() < 0.03 else {}
        for seed in range(random.choice((1, 1, 1, 1, 2, 4))):
            tokens = random.randint(1, _LONGEST_REPLY)
            sampling = Sampling(max_tokens=tokens, seed=seed, stop_token_ids=model.STOP_TOKENS, **options)
            reply = self._submit(router, Generation(prompt, sampling, salt, priority=priority))
        self._histories.append(prompt + reply)

    def on_end(self, request):
        """It is judged outside the router, which would catch a failed assertion."""
        timeline, reply = self._world.timeline, list(request.reply)
        timeline.at(0, lambda: self._judge(request, reply))
        request.on_news = lambda: timeline.at(0, lambda: self._judge(request, reply))

    def lose(self, router):
        """Its clients see their connections close."""
        for request in [request for request, (own, *_) in self.open.items() if own is router]:
            self._cancel(router, request)

    def _judge(self, request, reply):
        assert request in self.open, "answered twice"
        router, right, losses = self.open.pop(request)
        assert reply == right[: len(reply)], f"wrong reply: {reply}, not {right}"
        sampling, error = request.generation.sampling, str(request.error)
        if reply and sampling.prompt_logprobs is not None:
            scored = [each.chosen for each in request.unread.prompt_logprobs]
            assert scored == list(range(request.job.prompt_length - 1)), f"wrong positions scored: {scored}"
        if sampling.grammar == BAD_GRAMMAR and BAD_GRAMMAR in error:
            outcome = "failed by their own grammar"
        elif request.error:
            is_excused = any(excuse in error and router.losses - losses >= lost for excuse, lost in _EXCUSES.items())
            assert is_excused, f"failed without cause: {error}"
            outcome = "failed after losing workers"
        elif request in self._cancelled:
            outcome = "cancelled"
        else:
            assert reply == right, f"cut short: {reply}, not {right}"
            outcome = f"answered by the {request.served.route} route"
        self._world.counts.update({outcome: 1, "migrations": request.served.migrations})
        self._world.counts["pulls"] += request.served.pulled_bytes > 0
        self._world.counts["restores"] += request.served.restored_tokens > 0
        self._world.counts["moves with their blocks"] += bool(request.left and request.borrowed_tokens)
        self.digest = hash((self.digest, self._world.timeline.now, *reply))

    def _submit(self, router, generation):
        world = self._world
        try:
            request = router.core.submit(generation)
        except BatonError as error:
            assert isinstance(error, UnavailableError) or "queue is full" in str(error), error
            world.counts["refused at once"] += 1
            return []
        right = model.right_reply(world.spec, generation)
        self.open[request] = router, right, router.losses
        world.counts["accepted"] += 1
        if world.happens("cancellation"):
            world.after(world.random.expovariate(1 / 0.03), router, lambda: self._cancel(router, request))
        return right

    def _cancel(self, router, request):
        if request in self.open:
            self._cancelled.add(request)
            router.core.cancel(request)
