"""Scenarios that drive SGLang's real caches and allocators by hand, with no scheduler."""

import inspect
import random
from array import array
from itertools import product
from unittest.mock import patch

import sglang
import torch
from sglang.srt.managers import io_struct
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.radix_cache import MediaPrefixIdentity, RadixCache, RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs
from sglang_setup import WORKLOAD, sample

import kvscope
from kvscope.adapters.recording import Recording
from kvscope.adapters.sglang import install

IMAGES = [{"media_identity": MediaPrefixIdentity(((20, bytes([n]) * 32),))} for n in range(2)]


class User:
    """Serves requests from a cache. `serve` is a generator, so that several can be under way."""

    def __init__(self, kind, page, tokens=512, eagle=False):
        self.page, self.eagle, self.unified = page, eagle, kind != "radix"
        self.allocator = (
            PagedTokenToKVPoolAllocator(tokens, page, torch.float16, "cpu", None, False)
            if page > 1
            else TokenToKVPoolAllocator(tokens, torch.float16, "cpu", None, False)
        )
        params = CacheInitParams(
            False, ReqToTokenPool(8, 512, "cpu", False), self.allocator, page, is_eagle=eagle
        )
        params.enable_media_prefix = True
        if self.unified:
            params.tree_slots = (TreeSlot(component="FULL", family=TREE_TOKEN),)
            params.tree_core_backend = kind
        self.cache = (UnifiedRadixCache if self.unified else RadixCache)(params)
        self.recording, self.hits, self.slots, self.samples = None, [], [], []

    def attach(self, path, **options):
        self.recording = kvscope.attach(self.cache, path, **options)
        self.hits.clear()
        return self

    def match(self, tokens, **identity):
        found = self.cache.match_prefix(MatchPrefixParams(RadixKey(array("q", tokens), **identity)))
        self.hits.append(found.device_prefix_len)
        return found

    def serve(self, prompt, reply=(), chunk=None, **identity):
        cache, allocator, page = self.cache, self.allocator, self.page
        node = self.match(prompt[:-1], **identity).last_device_node
        lock, slots = cache.lock(node), cache.path_device_indices(node)
        cached, tokens = len(slots), [*prompt, *reply]
        yield
        need = -((cached - len(tokens)) // page) * page
        cache.evict(EvictParams(max(0, need - allocator.available_size())))
        if (new := allocator.alloc(need)) is not None:
            slots = torch.cat([slots, new])
            self.slots.append(slots.tolist())
            for stop in [*range(cached + chunk, len(tokens), chunk), len(tokens)] if chunk else [len(tokens)]:
                yield
                whole = (stop - self.eagle) // page * page
                key = RadixKey(array("q", tokens[: whole + self.eagle]), **identity)
                done = cache.insert(InsertParams(key, slots[:whole].clone(), prev_prefix_len=cached))
                if not self.unified:
                    allocator.free(slots[cached : done.prefix_len])
                slots, cached = (
                    torch.cat([cache.path_device_indices(done.last_device_node), slots[whole:]]),
                    whole,
                )
                lock, former = cache.lock(done.last_device_node), lock
                cache.unlock(former)
            yield
            allocator.free(slots[cached:])
        cache.unlock(lock)

    def run(self, *args, **options):
        for _ in self.serve(*args, **options):
            self.look()

    def look(self):
        if self.recording:
            self.samples.append(sample(self.recording, self.cache))

    def result(self):
        stopped = self.recording and self.recording.stopped
        if self.recording:
            self.look()
            self.recording.close()
        return {"hits": self.hits, "slots": self.slots, "samples": self.samples, "stopped": stopped}


def workload(user):
    for n, request in enumerate(WORKLOAD):
        user.run(
            request["prompt"], [1000 + n] * (request["max_tokens"] - 1), cache_salt=request["cache_salt"]
        )
    return user.result()


def shuffled(user, seed, path, attach_at=0):
    """Requests that share prefixes, several at a time, with their calls in a random order."""
    rng, running = random.Random(seed), []
    stems = [[rng.randrange(3) for _ in range(70)] for _ in range(3)]
    for turn in range(400):
        if path and turn == attach_at:
            user.attach(path)
        if rng.random() < 0.3 and len(running) < 5:
            prompt = rng.choice(stems)[: rng.randrange(2, 70)] + rng.choices(range(3), k=rng.randrange(20))
            identity = rng.choice([{}, {}, {"cache_salt": "a"}, {"extra_key": "a"}, *IMAGES])
            running.append(user.serve(prompt, [7] * rng.randrange(20), rng.choice([None, 20]), **identity))
        elif rng.random() < 0.1:
            user.match(rng.choice(stems))  # a look, with nothing to follow
        elif running and next(request := rng.choice(running), "done") == "done":
            running.remove(request)
        user.look()
    for request in running:
        list(request)
    return user.result()


def wrong_page(user):
    """The tree comes to list another prompt's page as the last of a prompt's."""
    first, second = list(range(48)), [*range(48 - user.page), *[99] * user.page]
    user.run(first)
    user.run(second)
    path, other = user.cache.path_device_indices, user.match(second).last_device_node
    user.cache.path_device_indices = lambda node: path(other)
    user.match(first)


def ignore_salt(user):
    owner = user.cache.tree_core if user.unified else user.cache
    method = "match_prefix" if user.unified else "_match_prefix_helper"
    match = getattr(owner, method)

    def as_ann(*args):
        getattr(args[-1], "key", args[-1]).cache_salt = "ann"
        return match(*args)

    setattr(owner, method, as_ann)


def ignored_salt(user):
    user.run(list(range(48)), cache_salt="ann")
    ignore_salt(user)
    user.match(list(range(48)), cache_salt="bob")


def warm(user, path, case):
    """The tree has a prompt of ann's from before the recording."""
    prompt = list(range(48))
    user.run(prompt, cache_salt="ann")
    user.attach(path)
    node = user.match(prompt, cache_salt="ann") if case != "salt" else None
    if case == "salt":
        ignore_salt(user)
        user.match(prompt, cache_salt="bob")
    elif case == "tokens":  # another prompt is given the pages that ann has hit
        user.run(other := [99] * 48, cache_salt="ann")
        path_of = user.cache.path_device_indices
        user.cache.path_device_indices = lambda _: path_of(node.last_device_node)
        user.match(other, cache_salt="ann")
    else:
        user.match(prompt, cache_salt="ann")
    return user.result()


def freed_in_tree(user):
    user.run(list(range(48)))
    user.allocator.free(user.cache.all_values_flatten()[-user.page :])
    user.match(list(range(48)))


def double_free(user):
    slots = user.allocator.alloc(user.page)
    user.allocator.free(slots)
    user.allocator.free(slots)


def evicted_unfreed(user):
    user.run(list(range(48)))
    user.allocator.free_segment = lambda *args, **kwargs: None
    user.cache.evict(EvictParams(48))


def reset(user):
    user.run(list(range(48)))
    user.cache.reset()
    user.look()
    user.allocator.clear()
    user.run(list(range(48)))
    user.cache.reset()


def patched(user, path, owner, when):
    """`match_prefix` answers for one prompt whatever it is asked."""
    target = user.cache if owner == "instance" else type(user.cache)
    if when == "after":
        user.attach(path)
    match, asked = target.match_prefix, MatchPrefixParams(RadixKey(array("q", range(50))))
    with patch.object(target, "match_prefix", lambda *args: match(*args[:-1], asked)):
        if when == "before":
            user.attach(path)
        user.run(list(range(50)))
        user.run(list(range(100, 150)))
        return user.result()


def newer(path):
    """A version that kvscope does not know, and then one that also lacks a method."""
    with patch.object(sglang, "__version__", "9.9"):
        User("radix", 16).attach(path).result()
        user = User("radix", 16)
        before = {*vars(user.cache), *vars(user.allocator)}
        with patch.object(RadixCache, "dec_lock_ref", None):
            try:
                user.attach(None)
            except ValueError as error:
                return {"error": str(error), "hooks": [*{*vars(user.cache), *vars(user.allocator)} - before]}


def rank(user, drifts):
    for n in range(6):
        if drifts and n == 3:
            user.cache.evict(EvictParams(512))
        user.run([*range(40), n])
    return user.result()


def scenarios(folder):
    """Yields each scenario's name and result. Its trace is that name's file in `folder`."""
    publish(ServerArgs(model_path="dummy"), role="test")

    def path(name):
        return folder / f"{name}.kvtrace"

    for kind in "radix", "python", "rust":
        for page in 1, 16:
            tag = f"{kind}-{page}"
            yield f"unrecorded-{tag}", workload(User(kind, page))
            yield (name := f"workload-{tag}"), workload(User(kind, page).attach(path(name)))
            for seed in range(4):
                user, name = User(kind, page, 320, eagle=seed == 3), f"shuffled-{tag}-{seed}"
                yield name, shuffled(user, seed, path(name), attach_at=seed % 3 * 90)
            for script in wrong_page, ignored_salt, freed_in_tree, double_free, evicted_unfreed, reset:
                script(user := User(kind, page).attach(path(name := f"{script.__name__}-{tag}")))
                yield name, user.result()
        for place in product(("instance", "class"), ("before", "after")):
            yield (name := "-".join((*place, kind))), patched(User(kind, 16), path(name), *place)
        for case in "sound", "salt", "tokens":
            yield (name := f"warm-{case}-{kind}"), warm(User(kind, 16), path(name), case)
        for number in range(3):
            user = User(kind, 16).attach(path(name := f"rank-{kind}-{number}"), key=bytes(16))
            yield name, rank(user, drifts=number == 2)

    yield "newer", newer(path("newer"))
    yield "prompts", workload(User("rust", 16).attach(path("prompts"), prompts=True))
    yield "last-steps", workload(User("rust", 16).attach(path("last-steps"), last_steps=5))
    user = User("rust", 16).attach(path("broken"))
    user.recording.step = lambda at: 1 / 0
    yield "broken", workload(user)
    try:
        kvscope.attach(RadixCache.create_simulated())
    except ValueError as error:
        yield "refused", {"error": str(error)}

    kinds = Req, RadixKey, SamplingParams, io_struct.SessionParams
    kinds += io_struct.TokenizedGenerateReqInput, io_struct.TokenizedEmbeddingReqInput
    yield "fields", {kind.__name__: list(inspect.signature(kind).parameters) for kind in kinds}

    recordings = []
    install(lambda: recordings.append(Recording(path(f"installed-{len(recordings)}"))) or recordings[-1])
    RadixCache.create_simulated()
    result = workload(User("rust", 16))
    recordings[0].close()
    yield "installed-0", {**result, "recordings": len(recordings)}
    with patch("kvscope.adapters.sglang.refusal", lambda cache: 'it is "odd"'):
        yield "installed-1", workload(User("rust", 16))
