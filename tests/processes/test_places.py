import multiprocessing
import os

from smg.config import Config
from smg.processes.board import Board, BoardFiles
from smg.processes.places import SharedPlaces

SEATS = 3


def cleared_board() -> Board:
    board = Board(BoardFiles.create(SEATS))
    for seat in range(SEATS):
        board.clear(seat)
    return board


def test_racing_processes_get_exactly_the_places_that_there_are():
    board, fork = cleared_board(), multiprocessing.get_context("fork")
    rounds, limit = 200, 50
    barrier, taken = fork.Barrier(SEATS), fork.Array("i", rounds * SEATS, lock=False)

    def race(seat):
        places = SharedPlaces(Config(max_concurrent_requests=limit), board, seat)
        for number in range(rounds):
            barrier.wait(60)
            while places.take(None):
                taken[number * SEATS + seat] += 1
            barrier.wait(60)
            while places.running:
                places.give_back()

    racers = [fork.Process(target=race, args=(seat,), daemon=True) for seat in range(SEATS)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert {sum(taken[start : start + SEATS]) for start in range(0, len(taken), SEATS)} == {limit}
    assert sum(board.running) == 0


def test_a_freed_place_wakes_the_oldest_waiter_and_nobody_passes_it():
    board = cleared_board()
    holder, early, late = (SharedPlaces(Config(max_concurrent_requests=1), board, seat) for seat in range(SEATS))
    assert holder.take(None) and not early.take(1.0) and not late.take(2.0)
    holder.give_back()
    assert os.read(board.bell(1), 10)
    assert not holder.take(None) and not late.take(2.0) and early.take(1.0)


def test_a_note_that_is_half_written_is_not_read():
    board = cleared_board()
    board.post(1, b"whole")
    assert [board.read(seat) for seat in range(SEATS)] == [b"", b"whole", b""]
    board._notes[1][8:10] = b"ne"
    assert board.read(1) is None
