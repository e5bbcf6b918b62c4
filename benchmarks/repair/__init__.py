"""The benchmark of stage=repair: how much of a leak do it and three rivals leave?"""
