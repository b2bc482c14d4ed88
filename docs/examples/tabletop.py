"""A small env with a noisy camera, for imitation.py. It is drawn with NumPy, and needs no GL."""

import gymnasium as gym
import numpy as np

PIXELS = 64
EPISODE_STEPS = 16

# Lengths are in the table's coordinates, which go from -1 to 1.
SPEED = 0.2
BALL_RADIUS = 0.12
TOLERANCE = 0.06

BALL_COLOURS = {"red": (200, 40, 40), "orange": (225, 125, 30), "blue": (50, 80, 200)}
GRIPPER_COLOUR = (235, 235, 235)
WOOD_COLOUR = (150, 120, 85)
SENSOR_NOISE = 3  # The standard deviation, in levels of 255.

# These are the coordinates of each pixel.
X, Y = np.meshgrid(*[np.linspace(-1, 1, PIXELS, dtype=np.float32)] * 2)


class Tabletop(gym.Env):
    """A gripper moves above three balls, and earns 1 if it is over the red one after 16 steps.

    An action is the gripper's velocity. An observation has the camera's picture, and the true
    positions, which are meant for a scripted expert. Each episode has its own wood and lighting.
    """

    def __init__(self):
        spaces = {"camera": gym.spaces.Box(0, 255, (PIXELS, PIXELS, 3), np.uint8)}
        for name in ["gripper", *BALL_COLOURS]:
            spaces[name] = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = gym.spaces.Dict(spaces)
        self.action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.gripper = self._random_position()
        self.balls = {}
        for name in BALL_COLOURS:
            self.balls[name] = self._free_position()

        self.scene = self._wood()
        for name, position in self.balls.items():
            self.scene = draw_ball(self.scene, position, BALL_COLOURS[name])
        self.light = self._lamp()
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        moved = self.gripper + SPEED * np.clip(action, -1, 1)
        self.gripper = moved.clip(-1, 1).astype(np.float32)
        is_over = self.steps == EPISODE_STEPS
        is_on_target = np.linalg.norm(self.gripper - self.balls["red"]) < TOLERANCE
        return self._observe(), float(is_over and is_on_target), is_over, False, {}

    def _observe(self):
        picture = draw_gripper(self.scene, self.gripper) * self.light
        picture += SENSOR_NOISE * self.np_random.standard_normal(picture.shape, np.float32)
        camera = picture.clip(0, 255).astype(np.uint8)
        return {"camera": camera, "gripper": self.gripper, **self.balls}

    def _random_position(self):
        return self.np_random.uniform(-0.75, 0.75, 2).astype(np.float32)

    def _free_position(self):
        while True:
            position = self._random_position()
            gaps = [np.linalg.norm(position - ball) for ball in self.balls.values()]
            if all(gap > 3 * BALL_RADIUS for gap in gaps):
                return position

    def _wood(self):
        angle, phase = self.np_random.uniform(0, 2 * np.pi, 2).astype(np.float32)
        along = X * np.cos(angle) + Y * np.sin(angle)
        across = Y * np.cos(angle) - X * np.sin(angle)
        waves = across + 0.06 * np.sin(4 * along + phase)
        grain = 1 + 0.08 * np.sin(23 * waves + phase) + 0.06 * np.sin(61 * waves)
        return grain[..., None] * np.float32(WOOD_COLOUR)

    def _lamp(self):
        brightness = self.np_random.uniform(0.8, 1.15)
        distance = distance_from(self._random_position())
        return brightness / (1 + 0.2 * distance**2)


def distance_from(position):
    return np.hypot(X - position[0], Y - position[1])[..., None]


def paint(picture, colour, depth):
    """Cover the picture where `depth`, the distance inside a shape's edge, is positive."""
    coverage = np.clip(0.5 + depth * PIXELS / 2, 0, 1)  # The edge is soft, over one pixel.
    return picture + coverage * (colour - picture)


def draw_ball(picture, position, colour):
    shadow = np.exp(-((distance_from(position + 0.05) / BALL_RADIUS) ** 2))
    from_highlight = distance_from(position - 0.04) / BALL_RADIUS
    shaded = np.float32(colour) * (1 - 0.3 * from_highlight) + 90 * np.exp(-6 * from_highlight**2)
    return paint(picture * (1 - 0.6 * shadow), shaded, BALL_RADIUS - distance_from(position))


def draw_gripper(picture, position):
    """The gripper is a ring that fits around a ball."""
    from_ring = abs(distance_from(position) - 1.3 * BALL_RADIUS)
    return paint(picture, np.float32(GRIPPER_COLOUR), 0.025 - from_ring)
