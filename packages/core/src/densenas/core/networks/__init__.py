"""All that needs torch: modules, models and the simulation of INT8."""
