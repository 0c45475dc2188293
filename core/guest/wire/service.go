package wire

// Guarded returns the Start to send. Work that names a service moves to a field that older agents refuse.
func (x *Start) Guarded() *Start {
	if x.GetCommand().GetService() != "" {
		x.Work = &Start_ServiceCommand{ServiceCommand: x.GetCommand()}
	} else if x.GetFile().GetService() != "" {
		x.Work = &Start_ServiceFile{ServiceFile: x.GetFile()}
	}
	return x
}

// Unguarded is the reverse of Guarded.
func (x *Start) Unguarded() *Start {
	if command := x.GetServiceCommand(); command != nil {
		x.Work = &Start_Command{Command: command}
	} else if file := x.GetServiceFile(); file != nil {
		x.Work = &Start_File{File: file}
	}
	return x
}
