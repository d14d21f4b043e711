"""A program to record: a one-block-a-request engine, whose first request stays cached."""

from kvscope.log import events as ev


class Toy:
    def serve(self, number):
        if number < 0:
            raise KeyError("the prompt was zanzibar")
        return number * 2


def attach(toy, recording, wrong_at=None):
    def served(_, result, number):
        recording.step()
        name, salt = recording.name("r"), "bob" if number == wrong_at else "ann"
        recording.emit(ev.Request(name, [987654321, 7, *range(number, number + 200)], {"salt": salt}))
        if number:
            recording.emit(ev.Hold("p", [0], name))
        else:
            recording.emit(
                ev.Alloc("p", [0], name), ev.Write("p", name, 0, [0, 1]), ev.Hold("p", [0], "cache")
            )
        recording.emit(
            ev.Read("p", name, 0, [0, 1], inferred=True), ev.Release("p", [0], name), ev.Finish(name)
        )
        recording.emit(ev.Decide("g", "served", number, public=True))

    recording.begin("toy", {"version": "1"})
    recording.emit(ev.Pool("p", 2, 2))
    recording.hook(toy, "serve", after=served)
    return recording
