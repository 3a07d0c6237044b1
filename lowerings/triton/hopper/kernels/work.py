"""How the resident programs share out the blocks, and which tiles each block visits.

A block is 128 queries or, going DOWN, 128 keys. A scheduler warp takes blocks from a queue, and
hands each to the other warps of its program on a ticket. One tile of a block is a step.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from compile_attn.lowerings.triton.hopper.kernels.language import constant, lanes
from compile_attn.lowerings.triton.hopper.kernels.rings import (
    acquire,
    new_ring,
    publish,
    read_number,
    receive,
    release,
    slot_of,
    vectors_of,
    write_number,
)
from compile_attn.lowerings.triton.kernels.memory import row_offsets
from compile_attn.lowerings.triton.kernels.planning import (
    BLOCK,
    FULL,
    HIDDEN,
    PARTIAL,
    count_runs,
    run_extent,
    span_of,
)


class Queue(NamedTuple):
    taken: Any  # A counter that starts at zero. With no plan all blocks cost the same, so None.
    heads: Any  # Counted across the batch.
    together: Any  # How many heads go through their blocks side by side.


class Ticket(NamedTuple):
    b: Any
    h: Any  # Going down, the key head.
    start: Any
    is_careful: Any  # Then hidden tiles are visited too, if they may count.
    partial_steps: Any  # Forward they come first, since they tend to hold the largest scores.
    full_steps: Any  # Going down they come first. Hidden tiles are always last.
    steps: Any  # Zero ends the program.


_FIELDS = gl.constexpr(len(Ticket._fields))


@gluon.jit
def count_blocks(queue: gl.tuple, call: gl.tuple, DOWN: gl.constexpr) -> gl.tensor:
    return queue.heads * gl.cdiv(call.keys if DOWN else call.queries, BLOCK)


@gluon.jit
def widened(queue: gl.tuple, call: gl.tuple, DOWN: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """Where each block streams only a part of its head, the cache has room for more heads.

    That evens out the end of the queue. All programs look at the same 32 blocks, and so agree.
    """
    together = gl.to_tensor(queue.together)
    lane = gl.arange(0, 32, lanes(1))
    head = lane * (queue.heads * (call.group if DOWN else 1)) // 32
    line = (lane * 13 % 32 * 2 + 1) * gl.cdiv(call.keys if DOWN else call.queries, BLOCK) // 64
    own = (head // call.heads, head % call.heads, line * BLOCK)
    span = span_of(call, own, FULL, DOWN, F) + span_of(call, own, PARTIAL, DOWN, F)
    streamed = gl.maximum(gl.max(span, 0), 1) * BLOCK
    while (2 * streamed <= (call.queries if DOWN else call.keys)) & (together < queue.heads):
        streamed, together = 2 * streamed, gl.minimum(2 * together, queue.heads)
    return Queue(queue.taken, queue.heads, together)


@gluon.jit
def next_block(queue: gl.tuple, number: gl.tensor, F: gl.constexpr) -> gl.tensor:
    if F.has_plan:
        number = gl.atomic_add(queue.taken, 1, sem="relaxed")
    return number + gl.num_programs(0)


@gluon.jit
def locate(queue: gl.tuple, number: gl.tensor, call: gl.tuple, DOWN: gl.constexpr) -> gl.tuple:
    """The batch entry, head and start of a block. Those that a causal mask makes long go first."""
    blocks = gl.cdiv(call.keys if DOWN else call.queries, BLOCK)
    first = number // (queue.together * blocks) * queue.together
    together = gl.minimum(queue.together, queue.heads - first)
    rest = number - first * blocks
    head, block = first + rest % together, rest // together
    heads = call.heads // call.group if DOWN else call.heads
    return head // heads, head % heads, (block if DOWN else blocks - 1 - block) * BLOCK


@gluon.jit
def new_tickets(DEPTH: gl.constexpr) -> gl.tuple:
    """Two loaders and two consumers read each."""
    return new_ring((vectors_of(gl.int32, DEPTH * _FIELDS, 1),), DEPTH, 1, 4)


@gluon.jit
def make_ticket(
    own: gl.tuple,
    is_careful: gl.tensor,
    faint: gl.tensor,
    call: gl.tuple,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    zero = constant(0, gl.int32)
    draft = Ticket(own[0], own[1], own[2], zero + is_careful, zero, zero, zero)
    partial = _walk_kind(_count, (), (zero,), draft, faint, call, PARTIAL, DOWN, F, C)[0]
    full = _walk_kind(_count, (), (zero,), draft, faint, call, FULL, DOWN, F, C)[0]
    steps = partial + full
    if F.revisits:
        steps = _walk_kind(_count, (), (steps,), draft, faint, call, HIDDEN, DOWN, F, C)[0]
    return Ticket(own[0], own[1], own[2], draft.is_careful, partial, full, gl.maximum(steps, 1))


@gluon.jit
def _count(
    _: gl.tuple,
    counts: gl.tuple,
    corner: gl.tuple,
    call: gl.tuple,
    IS_FULL: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    return (counts[0] + 1,)


@gluon.jit
def last_ticket() -> gl.tuple:
    zero = constant(0, gl.int32)
    return Ticket(zero, zero, zero, zero, zero, zero, zero)


@gluon.jit
def send_ticket(tickets: gl.tuple, turn: gl.tensor, ticket: gl.tuple) -> None:
    slot = acquire(tickets, turn)
    for n in gl.static_range(_FIELDS):
        write_number(tickets.buffers[0], slot * _FIELDS + n, ticket[n])
    publish(tickets, turn)


@gluon.jit
def read_ticket(tickets: gl.tuple, turn: gl.tensor) -> gl.tuple:
    fields = ()
    for n in gl.static_range(_FIELDS):
        fields += (
            read_number(tickets.buffers[0], slot_of(turn, tickets.ready.shape[0]) * _FIELDS + n),
        )
    return Ticket(*fields)


@gluon.jit
def receive_ticket(tickets: gl.tuple, turn: gl.tensor) -> gl.tuple:
    receive(tickets, turn)
    ticket = read_ticket(tickets, turn)
    release(tickets, turn)
    return ticket


@gluon.jit
def serve(
    VISIT: gl.constexpr,
    context: gl.tuple,
    tickets: gl.tuple,
    faint: gl.tensor,
    call: gl.tuple,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The life of a loading warp: it calls VISIT for each step of each ticket.

    VISIT gets `context`, the counts so far of steps and of dense tiles, and the tile's corner.
    """
    turn = constant(0, gl.int32)
    counts = (turn, turn)
    receive(tickets, turn)
    ticket = read_ticket(tickets, turn)
    while ticket.steps > 0:
        before = counts[0]
        counts = _walk_kind(
            VISIT, context, counts, ticket, faint, call, FULL if DOWN else PARTIAL, DOWN, F, C
        )
        counts = _walk_kind(
            VISIT, context, counts, ticket, faint, call, PARTIAL if DOWN else FULL, DOWN, F, C
        )
        if F.revisits:
            counts = _walk_kind(VISIT, context, counts, ticket, faint, call, HIDDEN, DOWN, F, C)
        if counts[0] == before:  # The pipeline needs a step. One past the end adds nothing.
            beyond = gl.cdiv(gl.to_tensor(call.queries if DOWN else call.keys), BLOCK) * BLOCK
            corner = _corner(ticket, ticket.h * (call.group if DOWN else 1), beyond, DOWN)
            counts = VISIT(context, counts, corner, call, False, F, C)
        release(tickets, turn)  # Only now, so that a scheduler can tell that the block ends soon.
        turn += 1
        receive(tickets, turn)
        ticket = read_ticket(tickets, turn)


@gluon.jit
def _walk_kind(
    VISIT: gl.constexpr,
    context: gl.tuple,
    counts: gl.tuple,
    ticket: gl.tuple,
    faint: gl.tensor,
    call: gl.tuple,
    KIND: gl.constexpr,
    DOWN: gl.constexpr,
    F: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    members = call.group if DOWN else 1
    for h in range(ticket.h * members, (ticket.h + 1) * members):
        own = (ticket.b, h, ticket.start)
        lowest, highest = 0, call.queries if DOWN else call.keys
        if KIND == HIDDEN and DOWN:
            lowest = gl.load(faint + row_offsets(call, ticket.b, h, 0, 2))
            highest = gl.load(faint + row_offsets(call, ticket.b, h, 1, 2))
        is_needed = ticket.is_careful != 0 if KIND == HIDDEN else True
        for run in range(count_runs(call, own, KIND, is_needed, DOWN, F)):
            first, stop = run_extent(call, own, KIND, run, DOWN, F)
            for along in range(gl.maximum(first, lowest), gl.minimum(stop, highest), C.step):
                corner = _corner(ticket, h, along, DOWN)
                counts = VISIT(context, counts, corner, call, KIND == FULL, F, C)
    return counts


@gluon.jit
def _corner(ticket: gl.tuple, h: gl.tensor, along: gl.tensor, DOWN: gl.constexpr) -> gl.tuple:
    """The batch entry, head, first query and first key of a tile."""
    return ticket.b, h, along if DOWN else ticket.start, ticket.start if DOWN else along
