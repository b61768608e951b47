class Screen:
    def __init__(self, victim):
        self.predict = victim.predict
