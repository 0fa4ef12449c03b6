"""Did x win? The 958 final boards of tic-tac-toe, one-hot encoded, by PCA and by LDA.

The boards follow from the rules; they are those of David W. Aha's Endgame data (1991).
"""

import numpy as np

from jdimred import LDA, PCA, plot
from scripts import classic

LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def has_won(board, player):
    return any(all(board[at] == player for at in line) for line in LINES)


def final_boards():
    boards, finished = {"b" * 9}, set()
    for player in "xoxoxoxox":
        moves = ((board, at) for board in boards for at in range(9) if board[at] == "b")
        boards = {board[:at] + player + board[at + 1 :] for board, at in moves}
        finished |= {board for board in boards if has_won(board, player) or "b" not in board}
        boards -= finished
    return sorted(finished)


def study():
    boards = final_boards()
    x = np.array([[cell == mark for cell in board for mark in "box"] for board in boards], float)
    y = np.array(["x won" if has_won(board, "x") else "x did not" for board in boards])
    results, axes = {"Boards": len(boards)}, classic.panels(2)
    for name, model, ax in zip(("PCA", "LDA"), (PCA(1), LDA()), axes, strict=True):
        z = model.fit_transform(x, y)
        results[f"Training accuracy on {name}'s first axis"] = LDA().fit(z, y).score(z, y)
        plot.histograms(model, x, y, ax=ax).set_title(name)
    return results, axes[0].figure


if __name__ == "__main__":
    classic.run(study, __doc__)
