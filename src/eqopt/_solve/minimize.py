Result = None
Status = None
minimize = None
