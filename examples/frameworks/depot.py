"""The task of the four agents here: look up a parcel, and name its town."""

import random

TOWNS = ["Leeds", "York", "Bath", "Derby", "Dover", "Oxford", "Bristol", "London"]


class Depot:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.parcel, self.town = rng.randint(100, 999), rng.choice(TOWNS)
        self.question, self.looked_up = f"Which town is parcel {self.parcel} in?", False

    def find_town(self, parcel: int) -> str:
        """Which town a parcel is in.

        Args:
            parcel: The parcel's number.
        """
        self.looked_up |= parcel == self.parcel
        return self.town if parcel == self.parcel else "There is no such parcel."

    def outcome(self, answer):
        right = self.looked_up and str(answer).strip(" .\n") == self.town
        return {"reward": {"right": right, "looked_up": self.looked_up / 4}, "success": right}
