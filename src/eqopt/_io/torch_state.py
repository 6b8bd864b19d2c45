export_torch_state = None
import_torch_state = None
