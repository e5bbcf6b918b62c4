# @package _global_
statistic: kendall
