"""The benchmark of the audit without a behavior: does it report the change that was planted?"""
