"""LD descends under continuous feedback. With the torque held for 0.1 s, it can climb."""

import safeagent as sa

formulation = sa.load("arm-descending").replace(timing={"period": 0.1, "duration": 0.1})
